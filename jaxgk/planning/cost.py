"""The cost model. One unit is one simple vector operation on one element.

The figures are nominal and not taken from the host: a plan, and so the bits of its results, depends on shapes alone.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

from jaxgk.loops.expr import Expr
from jaxgk.loops.index import points
from jaxgk.loops.statement import Statement

OPERATIONS = {
    **dict.fromkeys(("const", "axis", "affine", "data", "bitcast"), 0),
    **dict.fromkeys(("max", "min", "within"), 2),
    **dict.fromkeys(("narrow", "quotient", "remainder"), 5),
    **dict.fromkeys(("div", "sqrt", "rem"), 8),
    **dict.fromkeys(("exp", "exp2", "rsqrt"), 16),
    **dict.fromkeys(("log", "log2", "tanh", "logistic", "sin", "cos"), 28),
    **dict.fromkeys(("expm1", "log1p", "erf", "erfc", "tan", "atan", "atan2", "sinh", "cosh"), 45),
    **dict.fromkeys(("asin", "acos", "asinh", "acosh", "atanh", "threefry0", "threefry1", "lgamma", "digamma"), 60),
    "fmod": 20,
    "pow": 100,
    "libm": 800,
}


def operation(name: str) -> float:
    return OPERATIONS.get(name, 1)


def arithmetic(nodes: Iterable[Expr]) -> float:
    """Of evaluating each expression once for every point of its own axes."""
    return sum([operation(node.op) * points(node.axes) for node in nodes])


@functools.lru_cache(4096)
def of_statement(statement: Statement) -> float:
    return arithmetic(statement.nodes) + points(statement.axes)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CostModel:
    """The prices on one kind of device."""

    cores: int  # what a plan is judged on: how many rows it takes to keep the device busy
    memory_cores: int  # as many as it takes to use up the bandwidth of fresh memory
    max_tasks: int  # of one kernel
    cache_bytes: int  # what one core can keep near it
    fresh_bytes: float  # from which an array gets new pages for every call
    memory_byte: float
    cache_byte: float
    random_access: float  # of an element that cannot be moved as part of a vector
    update: float  # of a wide accumulator in memory
    launch: float
    dispatch: float  # of one of XLA's own operations
    task: float  # the least work that is worth waking a thread for
    private_bytes: int  # what the tasks' partial results may take together, however small the inputs
    scratch_bytes: float = math.inf  # and what they may take at most
    exposed: float = 1  # the share of a launch that shows when it is queued behind long work

    @property
    def pays_for_pages(self) -> bool:
        """Whether holding a large temporary takes time, and not only room."""
        return math.isfinite(self.fresh_bytes)

    def traffic(self, nbytes: float) -> float:
        """Of reading a whole array once."""
        return nbytes * (self.memory_byte if nbytes > self.cache_bytes else self.cache_byte)

    def keeping(self, nbytes: float) -> float:
        """Of writing a temporary and reading it back, with a premium on the memory that it holds."""
        return 5 * self.traffic(nbytes)

    def elapsed(self, work: float, most_tasks: int, cores: int | None = None) -> float:
        """The time of some work on the nominal machine, with a share for the cores that it keeps from other work."""
        cores = cores or self.cores
        return max(work / min(most_tasks, cores), min(work, self.task)) + work / cores

    def tasks_for(self, work: float, most: int) -> int:
        """Into how many tasks to cut some work. A power of two, which the usual numbers of cores share evenly."""
        return 1 << int(math.log2(max(1, min(work / self.task, most, self.max_tasks))))
