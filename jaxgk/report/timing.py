"""Timing calls."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax

LEAST_ROUNDS, MOST_ROUNDS = 3, 2000
LONG_SECONDS = 2.0  # from which one call measures as well as many


def finished(function: Any, args: Any, kwargs: Any) -> Any:
    return jax.block_until_ready(function(*args, **kwargs))


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def fastest(calls: list[Callable[[], Any]], seconds: float = 1.0) -> list[float]:
    """The least time of each. They take turns, so that a change in the machine's load falls on all."""
    best, deadline = [math.inf] * len(calls), time.perf_counter() + seconds
    for rounds in range(MOST_ROUNDS):
        if rounds >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for number, call in enumerate(calls):
            for _ in range(2):
                if not LONG_SECONDS < best[number] < math.inf:
                    best[number] = min(best[number], timed(call)[0])
    return best
