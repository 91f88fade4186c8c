"""How JAX's transformations act on an `optimized` equation: on its jaxpr, and the result is wrapped again."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, primitives
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxgk import compat
from jaxgk.graph.program import Program, evaluate
from jaxgk.ops.atoms import nbytes
from jaxgk.options import Options
from jaxgk.planning import work
from jaxgk.planning.targets import TARGETS
from jaxgk.staging.primitive import bind_traced, optimized_p, staged, traced


def _merged(is_chosen: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with the chosen positions taken from `chosen` in turn."""
    remaining = iter(chosen)
    return [next(remaining) if flag else other for flag, other in zip(is_chosen, others, strict=True)]


def _is_better_recomputed(jaxpr: Any, residuals: list[Any], options: Options) -> bool:
    """Whether the linear part should start again from the arguments, so that it can fuse and tile with the rest."""
    if jaxpr.effects or not all(
        isinstance(x, jax.ShapeDtypeStruct) and all(isinstance(n, int) for n in x.shape) for x in residuals
    ):
        return False
    total = sum(nbytes(Var(jax.core.ShapedArray(x.shape, x.dtype))) for x in residuals)
    extra = total - sum(map(nbytes, Program.of(jaxpr).inputs))
    if options.memory_limit is not None:
        return extra > options.memory_limit / 2
    target = TARGETS.get(options.target or jax.default_backend())
    if target is None or not target.pays_for_pages or extra <= max(total / 2, 8 * target.cache_bytes):
        return False
    return work.of_jaxpr(jaxpr, target) < target.keeping(extra) / (1 if extra >= target.fresh_bytes else 4)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, **params: Any) -> tuple[list, list]:
    is_active = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    pushed, is_moved = compat.jvp_jaxpr(jaxpr, is_active, False)
    values = staged(lambda: evaluate(pushed, *primals, *itertools.compress(tangents, is_active)), **params)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return values[: len(zeros)], _merged(is_moved, values[len(zeros) :], zeros)


def _linearize(is_vjp: bool, is_active: Sequence[bool], *primals: Any, jaxpr: Any, **params: Any) -> tuple:
    """Two equations, one for the values and one linear in the tangents."""
    rest: dict[str, Any] = {}

    def forward(args: Sequence[Any]) -> tuple:
        results, rest["is_moved"], *residuals, rest["linear"] = compat.linearize(jaxpr, is_vjp, is_active, args)
        return results, residuals

    first, types = traced(lambda: forward(primals))
    is_recomputed = _is_better_recomputed(jaxpr, jax.tree.leaves(types[1]), params["options"])
    if is_recomputed:
        results, residuals = optimized_p.bind(*primals, jaxpr=jaxpr, **params), [list(primals), None][: len(types[1])]
    else:
        results, residuals = jax.tree.unflatten(jax.tree.structure(types), bind_traced(first, **params))

    def linear(*args: Any) -> list[Any]:
        given, tangents = args[: len(residuals)], args[len(residuals) :]

        def moved() -> list[Any]:
            known = forward(given[0])[1] if is_recomputed else given
            return list(itertools.compress(rest["linear"](*known, *tangents), rest["is_moved"]))

        primitive = compat.for_transposing_only(optimized_p) if is_vjp else optimized_p
        zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
        return _merged(rest["is_moved"], staged(moved, **params, primitive=primitive), zeros)

    return results, rest["is_moved"], *residuals, linear


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any, **params: Any) -> Any:
    results, logs = staged(lambda: compat.transpose(jaxpr, cotangents, args), **params)
    for accumulator, result in zip(args, results, strict=True):
        if result is not None:
            accumulator.accum(result)
    return logs


def _partly_known(trace: Any, *tracers: Any, jaxpr: Any, **params: Any) -> list[Any]:
    is_unknown = [not tracer.is_known() for tracer in tracers]
    first, second, is_staged, _ = compat.partial_eval_jaxpr(jaxpr, is_unknown, False)
    known = staged(lambda: evaluate(first, *(t.pval.get_known() for t in tracers if t.is_known())), **params)
    count = is_staged.count(False)
    operands = [*map(trace.new_instantiated_const, known[count:]), *itertools.compress(tracers, is_unknown)]
    unknown = trace.default_process_primitive(optimized_p, operands, params | {"jaxpr": second})
    sides = iter(known), iter(unknown)
    return [next(sides[flag]) for flag in is_staged]


def _batch(axis: Any, args: Sequence[Any], dimensions: Sequence[int | None], *, jaxpr: Any, **params: Any) -> tuple:
    batched, result_dimensions = compat.batch_jaxpr(jaxpr, axis, tuple(dimensions))
    return staged(lambda: evaluate(batched, *args), **params), result_dimensions


def _without_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot prune the unused results of a kernel."""
    eqn = rest[-1]  # newer versions also pass which refs are live, and these equations take none
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    jaxpr, needed = pe.dce_jaxpr(eqn.params["jaxpr"].jaxpr, used)
    invars, outvars = list(itertools.compress(eqn.invars, needed)), list(itertools.compress(eqn.outvars, used))
    params = eqn.params | {"jaxpr": compat.closed(jaxpr)}
    return needed, eqn.replace(invars=invars, outvars=outvars, params=params)


def _under_a_policy(*args: Any) -> tuple:
    """Lets `jax.checkpoint` choose what to save from inside, as it does for a plain call."""
    *rest, eqn = args
    call = primitives.closed_call_p
    rule: Any = pe.partial_eval_jaxpr_custom_rules[call]
    known, staged_part, *others = rule(*rest, eqn.replace(primitive=call, params={"call_jaxpr": eqn.params["jaxpr"]}))

    def wrapped(part: JaxprEqn) -> JaxprEqn:
        return part.replace(primitive=optimized_p, params=eqn.params | {"jaxpr": part.params["call_jaxpr"]})

    return wrapped(known), wrapped(staged_part), *others


pe.partial_eval_jaxpr_custom_rules[optimized_p] = _under_a_policy
ad.primitive_jvps[optimized_p] = _jvp
pe.custom_partial_eval_rules[optimized_p] = _partly_known
compat.register_rules(optimized_p, _linearize, _transpose)
batching.fancy_primitive_batchers[optimized_p] = _batch
pe.dce_rules[optimized_p] = _without_dead_code
