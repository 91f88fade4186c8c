"""A drop-in for `jax.jit` that fuses programs into generated kernels."""

from jaxgk.api import disable, enable, keep, optimize, register
from jaxgk.report.compare import compare
from jaxgk.report.explain import explain
from jaxgk.staging.limits import MemoryLimitError

__all__ = ["MemoryLimitError", "compare", "disable", "enable", "explain", "keep", "optimize", "register"]
