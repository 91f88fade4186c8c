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
from jax.extend.core import jaxprs_in_params

from jaxgk.options import size_as_text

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


def _resident_growth(function: Any, /, *args: Any, **kwargs: Any) -> int:
    before = settled_bytes()
    _RESET_PEAK.write_text("5")
    results = jax.block_until_ready(function(*args, **kwargs))
    growth = _resident("VmHWM") - before - sum(leaf.nbytes for leaf in jax.tree.leaves(results))
    # The allocator may have kept the pages of the last call's temporaries.
    return max(growth, _compiler_estimate(function, *args, **kwargs))


def _compiler_estimate(function: Any, /, *args: Any, **kwargs: Any) -> int:
    return function.lower(*args, **kwargs).compile().memory_analysis().temp_size_in_bytes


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


def _largest_value(jaxpr: Any) -> int:
    avals = (var.aval for eqn in jaxpr.eqns for var in eqn.outvars if isinstance(var.aval, jax.core.ShapedArray))
    inner = (_largest_value(body) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))
    return max([0, *(aval.size * aval.dtype.itemsize for aval in avals), *inner])


def why_too_large(jitted: Any, args: Any, kwargs: Any) -> str | None:
    """Compiles a function, and says why calling it could exhaust the host's memory. Other devices raise instead."""
    traced = jitted.trace(*args, **kwargs)
    compiled = traced.lower().compile()
    if compiled.runtime_executable().local_devices()[0].platform != "cpu":
        return None
    analysis = compiled.memory_analysis()
    needed = analysis.temp_size_in_bytes + analysis.output_size_in_bytes
    if "kind=kCustom" in compiled.as_text():  # a library's fusion, whose buffers XLA does not count
        needed = max(needed, 2 * _largest_value(traced.jaxpr))
    if needed <= 0.9 * _available():
        return None
    return f"it is predicted to need up to {size_as_text(needed)}, and {size_as_text(_available())} is free"
