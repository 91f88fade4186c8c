"""Measuring the working memory of one call, and foreseeing that there is not enough."""

import ctypes
import gc
import os
import pathlib
import platform
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import psutil

from jaxgk.options import size_as_text
from jaxgk.staging import executables

NOISE_BYTES = 4 * 2**20  # below this, resident size mostly shows the allocator
_RESET_PEAK = pathlib.Path("/proc/self/clear_refs")
_CONTAINER_LIMITS = [pathlib.Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", pathlib.Path("/proc/self/status").read_text())[0])


def settled_bytes() -> int:
    """The resident size, once what is free has been given back."""
    time.sleep(0.1)  # XLA frees the last call's buffers on another thread
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _resident("VmRSS")


def _analysis(function: Any, args: Any, kwargs: Any) -> Any:
    return function.trace(*args, **kwargs).lower().compile().memory_analysis()


def _resident_growth(function: Any, args: Any, kwargs: Any) -> int:
    analysis = _analysis(function, args, kwargs)
    jax.block_until_ready((args, kwargs))
    before = settled_bytes()
    _RESET_PEAK.write_text("5")
    results = jax.block_until_ready(function(*args, **kwargs))
    fresh = sum(leaf.nbytes for leaf in jax.tree.leaves(results)) - analysis.alias_size_in_bytes
    # The allocator may have kept the pages of the last call's temporaries.
    return max(_resident("VmHWM") - before - fresh, analysis.temp_size_in_bytes)


def _compiler_estimate(function: Any, args: Any, kwargs: Any) -> int:
    return _analysis(function, args, kwargs).temp_size_in_bytes


def meter(results: Any) -> tuple[str, Callable[..., int]]:
    """The best method for where these results were computed, and a function of a jitted function and its arguments.

    Resident size comes first, because XLA's own figure misses what its CPU libraries allocate.
    """
    on_cpu = all(device.platform == "cpu" for leaf in jax.tree.leaves(results) for device in leaf.devices())
    if on_cpu and platform.libc_ver()[0] == "glibc" and os.access(_RESET_PEAK, os.W_OK):
        return "resident", _resident_growth
    return "XLA's figure", _compiler_estimate


def _available() -> int:
    """The host's memory that this process can still take, within any limit on its container."""
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    room = (int(limit) - psutil.Process().memory_info().rss for limit in limits if limit.isdecimal())
    return min([psutil.virtual_memory().available, *room])


def why_too_large(jitted: Any, args: Any, kwargs: Any) -> str | None:
    """Compiles a function, and says why calling it could exhaust the host's memory. Other devices raise instead."""
    compiled = jitted.trace(*args, **kwargs).lower().compile()
    if not executables.is_on_cpu(compiled):
        return None
    needed = executables.working_bytes(compiled) + compiled.memory_analysis().output_size_in_bytes
    if needed <= 0.9 * _available():
        return None
    return f"it is predicted to need up to {size_as_text(needed)}, and {size_as_text(_available())} is free"
