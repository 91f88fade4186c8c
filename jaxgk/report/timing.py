"""Timing calls."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import psutil

LEAST_ROUNDS, MOST_ROUNDS = 3, 2000
LONG_SECONDS = 2.0  # from which one call measures as well as many
LEAST_PAGING = 1e-3  # seconds of a call, below which the system's clock is too coarse to tell


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


@dataclasses.dataclass
class Timer:
    """Calls a function again and again. `arguments` gives those of each call, and is not timed."""

    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, Any]]
    best: float = math.inf
    _user: float = 0
    _system: float = 0

    def call(self) -> tuple[float, Any]:
        args, kwargs = jax.block_until_ready(self.arguments())
        before = psutil.Process().cpu_times() if LEAST_PAGING < self.best < math.inf else None
        seconds, results = timed(lambda: jax.block_until_ready(self.function(*args, **kwargs)))
        if before:
            after = psutil.Process().cpu_times()
            self._user, self._system = (
                self._user + after.user - before.user,
                self._system + after.system - before.system,
            )
        return seconds, results

    @property
    def system_seconds(self) -> float:
        """The operating system's share of the best time, which is nearly all for mapping fresh pages."""
        return self.best * self._system / (self._user + self._system) if self._system else 0.0


def of_call(function: Callable[..., Any], *args: Any) -> Timer:
    return Timer(function, lambda: (args, {}))


def fastest(timers: list[Timer], seconds: float = 1.0) -> list[float]:
    """The least time of each. They take turns, so that a change in the machine's load falls on all."""
    deadline = time.perf_counter() + seconds
    for rounds in range(MOST_ROUNDS):
        if rounds >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for timer in timers:
            for _ in range(2):
                if not LONG_SECONDS < timer.best < math.inf:
                    timer.best = min(timer.best, timer.call()[0])
    return [timer.best for timer in timers]
