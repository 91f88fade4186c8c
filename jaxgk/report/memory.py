"""Measuring the working memory of one call."""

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

NOISE_BYTES = 4 * 2**20  # below this, resident size mostly shows the allocator
_RESET_PEAK = pathlib.Path("/proc/self/clear_refs")


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", pathlib.Path("/proc/self/status").read_text())[0])


def _resident_growth(function: Any, /, *args: Any, **kwargs: Any) -> int:
    time.sleep(0.1)  # XLA frees the last call's buffers on another thread
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = _resident("VmRSS")
    _RESET_PEAK.write_text("5")
    results = jax.block_until_ready(function(*args, **kwargs))
    return max(_resident("VmHWM") - before - sum(leaf.nbytes for leaf in jax.tree.leaves(results)), 0)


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
