"""A drop-in for `jax.jit` that fuses programs into generated kernels."""

from jaxgk.api import keep, optimize, register
from jaxgk.passes.memory.plan import MemoryLimitError
from jaxgk.report.compare import compare
from jaxgk.report.explain import explain

__all__ = ["MemoryLimitError", "compare", "explain", "keep", "optimize", "register"]
