"""`jaxgk.compare`: measured time, memory and agreement beside `jax.jit`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxgk import api, compat, options
from jaxgk.graph.program import Program
from jaxgk.options import size_as_text as size
from jaxgk.report import agreement, memory, profile, timing
from jaxgk.report.comparison import Comparison, Limited, Measurement
from jaxgk.report.explain import explain
from jaxgk.report.progress import progress
from jaxgk.staging.limits import MemoryLimitError
from jaxgk.staging.site import enabled
from jaxgk.staging.tracing import as_plain_jit, name_of


class _Contender:
    """A jitted function that has been called once."""

    def __init__(self, jitted: Any, arguments: Callable[[], tuple[Any, Any]], seconds_so_far: float = 0) -> None:
        self.timer = timing.Timer(jitted, arguments)
        seconds, self.results = self.timer.call()
        self.first_call_seconds = seconds_so_far + seconds


class _Baseline:
    """A jitted function, in which any optimized ones are merely jitted too."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with as_plain_jit(True):
            return self._jitted(*args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        with as_plain_jit(True):
            return self._jitted.trace(*args, **kwargs)


def _with_copies(jitted: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments, with copies of those that the function takes as donations."""
    numbers, names = compat.donated_arguments(jitted)
    positions = {number % len(args) for number in numbers if -len(args) <= number < len(args)}

    def copied(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, jax.Array) else leaf, tree)

    args = tuple(copied(arg) if position in positions else arg for position, arg in enumerate(args))
    return args, {name: copied(arg) if name in names else arg for name, arg in kwargs.items()}


def _first_of_jit(baseline: _Baseline, arguments: Callable[[], tuple[Any, Any]]) -> _Contender | str:
    """jit's run, or why there is none. A process that takes too much of the host's memory is killed with no error."""
    try:
        seconds, reason = timing.timed(lambda: memory.why_too_large(baseline, *arguments()))
        return reason or _Contender(baseline, arguments, seconds)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return "it ran out of memory"


def _profile(optimized: Any, explained: Callable[..., Any], args: Any, kwargs: Any) -> list[profile.Operation]:
    text, program = optimized.lower(*args, **kwargs).compile().as_text(), Program.of(explained(*args, **kwargs).jaxpr)
    try:
        return profile.of_call(lambda: optimized(*args, **kwargs), text, program)
    except RuntimeError as error:
        if "already been started" not in str(error):  # the user's own trace
            raise
        return []


def _measure(
    function: Any, keywords: dict[str, Any], limits: list[int], args: Any, kwargs: Any, begin: Callable[[str], None]
) -> Comparison:
    function = functools.wraps(function)(functools.partial(function))  # which JAX has not compiled yet
    begin("first call of jax.jit")
    jitted = jax.jit(function, **options.parse(keywords)[1])
    plain, arguments = _Baseline(jitted), functools.partial(_with_copies, jitted, args, kwargs)
    baseline, verdicts = _first_of_jit(plain, arguments), []
    coarse = agreement.coarse_results(plain.trace(*args, **kwargs).jaxpr)

    def wider(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_copies(jitted, args, kwargs)
        return None if memory.why_too_large(plain, args, kwargs) else plain(*args, **kwargs)

    def first_call(label: str, **changes: Any) -> _Contender:
        begin(f"first call of {label}")
        contender = _Contender(api.optimize(function, **keywords | changes), arguments)
        if isinstance(baseline, _Contender):
            exact = functools.partial(agreement.in_float64, wider, args, kwargs)
            verdicts.append(agreement.judge(contender.results, baseline.results, exact, coarse))
        return contender

    ours, least = first_call("jaxgk"), dict[int, int]()
    method, peak = memory.meter(ours.results)
    contenders: dict[Any, _Contender] = {"jit": baseline} if isinstance(baseline, _Contender) else {}
    contenders["jaxgk"] = ours
    for limit in limits:
        try:
            contenders[limit] = first_call(f"jaxgk within {size(limit)}", memory_limit=limit)
            contenders[limit].results = None
        except MemoryLimitError as error:
            least[limit] = error.least_bytes
    for contender in contenders.values():
        contender.results = None
    begin("measuring memory")
    peaks = {label: peak(contender.timer.function, *arguments()) for label, contender in contenders.items()}
    begin("timing")
    timing.fastest([contender.timer for contender in contenders.values()])
    measured = {
        label: Measurement(entry.timer.best, entry.first_call_seconds, peaks[label], entry.timer.system_seconds)
        for label, entry in contenders.items()
    }
    begin("profiling")
    operations = _profile(ours.timer.function, explain(function, **keywords), *arguments())
    return Comparison(
        name_of(function),
        measured.get("jit"),
        measured["jaxgk"],
        method,
        max((error for error, _ in verdicts), default=None),
        all(agrees for _, agrees in verdicts) if verdicts else None,
        baseline if isinstance(baseline, str) else None,
        [Limited(limit, measured.get(limit), least.get(limit)) for limit in limits],
        operations,
    )


def compare(
    function: Callable[..., Any], /, *, memory_limits: Iterable[int | str] = (), **keywords: Any
) -> Callable[..., Comparison]:
    """Runs a function under `jax.jit` and under `jaxgk.optimize`, and measures both.

    >>> import jax.numpy as jnp, jaxgk
    >>> jaxgk.compare(lambda x: jnp.tanh(x).sum(0))(jnp.ones((1000, 100))).agrees
    True

    Args:
        function: The function to measure. It may be optimized already. What it takes as donations are copies.
        memory_limits: Values of `memory_limit` under which to measure it as well.
        **keywords: Those of `jaxgk.optimize`.

    Returns:
        A function from arguments to a `Comparison`.
    """
    api.check_function("compare", function)
    function, keywords = api.unwrapped(function, keywords)
    options.parse(keywords)
    if isinstance(memory_limits, str) or not isinstance(memory_limits, Iterable):
        raise TypeError(f'memory_limits must be a list of sizes, such as ["1GiB", "200MiB"], not {memory_limits!r}.')
    limits = sorted({options.size_in_bytes("memory_limit", limit) for limit in memory_limits}, reverse=True)

    def measure(*args: Any, **kwargs: Any) -> Comparison:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs))):
            raise TypeError(
                "jaxgk.compare runs the function, so it needs arrays. jaxgk.explain takes ShapeDtypeStructs."
            )
        # Otherwise every timed call would include the transfer.
        args, kwargs = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
        with progress(name_of(function), 5 + len(limits)) as begin, enabled(None):
            return _measure(function, keywords, limits, args, kwargs, begin)

    return measure
