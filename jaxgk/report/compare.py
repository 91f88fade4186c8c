"""`jaxgk.compare`: measured time, memory and agreement beside `jax.jit`."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import humanfriendly
import jax
import numpy as np
from tabulate import tabulate

from jaxgk import api, options
from jaxgk.report import agreement, memory

LEAST_ROUNDS, MOST_ROUNDS, SECONDS = 3, 200, 1.0


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float  # of the fastest call
    first_call_seconds: float
    peak_bytes: int  # working memory, apart from arguments and results


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    name: str
    jit: Measurement
    jaxgk: Measurement
    memory_method: str
    error: float  # the largest relative difference between the results
    agrees: bool

    @property
    def speedup(self) -> float:
        return self.jit.seconds / self.jaxgk.seconds

    @property
    def memory_ratio(self) -> float:
        """How many times less working memory jaxgk needs. Amounts too small to measure count as equal."""
        return max(self.jit.peak_bytes, memory.NOISE_BYTES) / max(self.jaxgk.peak_bytes, memory.NOISE_BYTES)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"speedup": self.speedup, "memory_ratio": self.memory_ratio}

    def __repr__(self) -> str:
        rows = [
            (
                name,
                f"{m.seconds * 1e3:.3g} ms",
                humanfriendly.format_size(m.peak_bytes, binary=True),
                f"{m.first_call_seconds:.2f} s",
            )
            for name, m in (("jax.jit", self.jit), ("jaxgk", self.jaxgk))
        ]
        table = tabulate(rows, (self.name, "time", f"working memory ({self.memory_method})", "first call"))
        verdict = "results agree" if self.agrees else "RESULTS DIFFER"
        ratios = f"{self.speedup:.2f}x the speed, {self.memory_ratio:.1f}x less memory"
        return f"{table}\n{ratios}; {verdict} (relative difference {self.error:.1e})"


def _finished(function: Any, args: Any, kwargs: Any) -> Any:
    return jax.block_until_ready(function(*args, **kwargs))


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _fastest(calls: list[Callable[[], Any]]) -> list[float]:
    """The contenders take turns, so that a change in the machine's load falls on both."""
    best, deadline = [np.inf] * len(calls), time.perf_counter() + SECONDS
    for rounds in range(MOST_ROUNDS):
        if rounds >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        best = [min(seconds, _timed(call)[0], _timed(call)[0]) for seconds, call in zip(best, calls, strict=True)]
    return best


def compare(function: Callable[..., Any], /, **keywords: Any) -> Callable[..., Comparison]:
    """Runs a function under `jax.jit` and under `jaxgk.optimize`, and measures both.

    >>> import jax.numpy as jnp, jaxgk
    >>> jaxgk.compare(lambda x: jnp.tanh(x).sum(0))(jnp.ones((1000, 100))).agrees
    True

    Args:
        function: The function to measure. It is called many times, so its arguments are never donated.
        **keywords: Those of `jaxgk.optimize`.

    Returns:
        A function from arguments to a `Comparison`.
    """
    api.check_function("compare", function)
    keywords = {name: value for name, value in keywords.items() if not name.startswith("donate_arg")}
    _, for_jit = options.parse(keywords)

    def measure(*args: Any, **kwargs: Any) -> Comparison:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs))):
            raise TypeError(
                "jaxgk.compare runs the function, so it needs arrays. jaxgk.explain takes ShapeDtypeStructs."
            )
        # Otherwise every timed call would include the transfer.
        args, kwargs = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
        jitted = [jax.jit(function, **for_jit), api.optimize(function, **keywords)]
        calls: list[Callable[[], Any]] = [functools.partial(_finished, f, args, kwargs) for f in jitted]
        (jit_first, expected), (our_first, got) = map(_timed, calls)
        error, agrees = agreement.judge(got, expected, lambda: agreement.in_float64(jitted[0], args, kwargs))
        method, peak = memory.meter(expected)
        del expected, got
        peaks = [peak(f, *args, **kwargs) for f in jitted]
        theirs, ours = map(Measurement, _fastest(calls), (jit_first, our_first), peaks)
        return Comparison(api.name_of(function), theirs, ours, method, error, agrees)

    return measure
