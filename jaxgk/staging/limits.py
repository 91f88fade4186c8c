"""`memory_limit` is kept or refused. What counts is the compiled program's own figure, wherever it can be compiled."""

import functools
from collections.abc import Callable

from jaxgk import compat
from jaxgk.graph import liveness
from jaxgk.graph.inline import Inliner
from jaxgk.graph.kernel import maker
from jaxgk.graph.program import Program, nested
from jaxgk.ops.atoms import nbytes
from jaxgk.options import size_as_text
from jaxgk.passes.context import Context, Strategy, log
from jaxgk.passes.memory import strategies
from jaxgk.passes.pipeline import Steps
from jaxgk.planning import work
from jaxgk.staging import alone, executables
from jaxgk.staging.site import Site

LAST_TRIED = 3  # of the plans that are predicted to be smallest, when none is predicted to fit


class MemoryLimitError(ValueError):
    """No plan fits `memory_limit`. `least_bytes` is a limit that one does fit."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


def _refusal(limit: int, least: int, explanation: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"No plan fits memory_limit={size_as_text(limit)}. "
        f"The least that jaxgk can reach is {size_as_text(least)} ({least} bytes). {explanation}",
        least,
    )


def compiled_bytes(jaxpr: compat.Closed, written: Program, site: Site) -> int | None:
    """The working memory of a jaxpr that stands for a `written` program, if its devices are at hand."""
    if not site.devices:
        return None
    lowered = alone.lowered(jaxpr, written, site)
    with compat.at_top_level():
        return executables.working_bytes(lowered.compile())


def _in_the_way(program: Program, context: Context) -> str:
    def source(span: liveness.Temporary) -> str | None:
        return compat.source_line(maker(span.var, span.eqn))

    largest = sorted(liveness.at_peak(program, context.owned), key=lambda span: -nbytes(span.var))[:5]
    lines = [f"\n  {s.var.aval.str_short()}, {size_as_text(nbytes(s.var))}, from {source(s)}" for s in largest]
    if not lines:
        return "XLA and the kernels need it as scratch."
    return f"The largest buffers at the peak, of which XLA may keep some in the room of results, are:{''.join(lines)}"


def fastest_within(
    limit: int, planned: Callable[[Strategy], Steps], measured: Callable[[Program], int | None], context: Context
) -> tuple[Steps, int]:
    """The fastest plan of the first round in which any fits, and its working memory."""

    def final(strategy: Strategy) -> Program:
        return [*planned(strategy).values()][-1]

    @functools.cache
    def predicted(strategy: Strategy) -> int:
        return liveness.peak(final(strategy), context.owned)

    @functools.cache
    def needed(strategy: Strategy) -> int:
        real = measured(final(strategy))
        log.debug("%s is predicted to need %d bytes, and as compiled needs %s", strategy, predicted(strategy), real)
        eqns = (eqn for body in nested(final(strategy)) for eqn in body.eqns)
        return predicted(strategy) if real is None else real + max(map(liveness.library_bytes, eqns), default=0)

    reachable: list[Strategy] = []
    for candidates in strategies.rounds(limit):
        hopeful = [strategy for strategy in candidates if predicted(strategy) <= limit]
        for strategy in sorted(hopeful, key=lambda strategy: work.of_program(final(strategy), context.target)):
            if needed(strategy) <= limit:
                return planned(strategy), needed(strategy)
        reachable += filter(strategies.is_for_any_limit, candidates)
    # These are tried under every limit, so the least that they need is a limit that will be met.
    smallest = min([Strategy(), *sorted(dict.fromkeys(reachable), key=predicted)[:LAST_TRIED]], key=needed)
    if needed(smallest) > limit:
        raise _refusal(limit, needed(smallest), _in_the_way(final(smallest), context))
    return planned(smallest), needed(smallest)


def check_whole(limit: int, under: Callable[[int], Program], written: Program, site: Site, why: str) -> int:
    """The working memory of a program that XLA gets as it is, apart from any parts that are planned `under` a limit."""

    def needed(allowed: int) -> int:
        program = under(allowed)
        if not compat.has_only_arrays([*program.constants, *program.inputs], program.eqns):
            raise MemoryLimitError(f"memory_limit cannot be checked, since the program {why}. Leave it out.")
        try:
            real = compiled_bytes(program.to_jaxpr(), written, site)
        except MemoryLimitError as error:
            return error.least_bytes
        return liveness.peak(Inliner().flattened(program)) if real is None else real

    allowed = limit
    while (least := needed(allowed)) > allowed:
        allowed = least
    if allowed > limit:
        raise _refusal(
            limit, allowed, f"The program {why.partition(', and has')[0]}, so only parts of it can be rewritten."
        )
    return least
