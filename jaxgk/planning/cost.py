"""The cost model. One unit is one simple vector operation on one element.

The figures are nominal and not taken from the host: a plan, and so the bits of its results, depends on shapes alone.
"""

import math
from collections.abc import Iterable

from jaxgk.loops.expr import Expr
from jaxgk.loops.index import Index

LANES = 16
CORES = 8  # what a plan is judged on; it is cut into enough tasks for MAX_TASKS cores
MEMORY_CORES = 3  # as many as it takes to use up the bandwidth of fresh memory
MAX_TASKS = 64  # the runtime keeps those of a phase in the bits of one word
CACHE_BYTES = 512 * 1024
FRESH_BYTES = 32 * 2**20  # from which glibc maps new pages for every call, and huge ones pay
MEMORY_BYTE = 6.0
CACHE_BYTE = 0.5
RANDOM_ACCESS = 40.0  # of an element that cannot be moved as part of a vector
UPDATE = 8.0  # of a wide accumulator in memory
LAUNCH = 2e5
TASK = 4e6  # the least work that is worth waking a thread for
PRIVATE_BYTES = 4 * 2**20  # what the tasks' partial results may take together, however small the inputs
SHORT = 4  # axes up to this length are written out

OPERATIONS = {
    **dict.fromkeys(("const", "axis", "affine", "data", "bitcast"), 0),
    **dict.fromkeys(("max", "min", "within"), 2),
    **dict.fromkeys(("narrow", "quotient", "remainder"), 5),
    **dict.fromkeys(("div", "sqrt", "rem"), 8),
    **dict.fromkeys(("exp", "exp2", "rsqrt"), 16),
    **dict.fromkeys(("log", "log2", "tanh", "logistic", "sin", "cos"), 28),
    **dict.fromkeys(("expm1", "log1p", "erf", "erfc", "tan", "atan", "atan2", "sinh", "cosh"), 45),
    **dict.fromkeys(("asin", "acos", "asinh", "acosh", "atanh"), 60),
    "fmod": 20,
    "pow": 100,
    "libm": 800,
}


def operation(name: str) -> float:
    return OPERATIONS.get(name, 1)


def traffic(nbytes: int) -> float:
    """Of reading a whole array once."""
    return nbytes * (MEMORY_BYTE if nbytes > CACHE_BYTES else CACHE_BYTE)


def keeping(nbytes: int) -> float:
    """Of writing a temporary into fresh pages and reading it back, with a premium on the memory that it holds."""
    return 5 * traffic(nbytes)


def points(axes: Iterable[Index]) -> int:
    return math.prod([axis.extent for axis in axes])


def arithmetic(nodes: Iterable[Expr]) -> float:
    """Of evaluating each expression once for every point of its own axes."""
    return sum([operation(node.op) * points(node.axes) for node in nodes])


def elapsed(work: float, most_tasks: int, cores: int = CORES) -> float:
    """The time of some work on the nominal machine, with a share for the cores that it keeps from other work."""
    return max(work / min(most_tasks, cores), min(work, TASK)) + work / cores


def tasks_for(work: float, most: int) -> int:
    """Into how many tasks to cut some work. A power of two, which the usual numbers of cores share evenly."""
    return 1 << int(math.log2(max(1, min(work / TASK, most, MAX_TASKS))))
