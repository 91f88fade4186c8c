"""The loop IR: a kernel as a tree of loops, whose leaves are stages of statements."""

import dataclasses

from jaxgk.loops import index as ix
from jaxgk.loops.index import Buffer, Index
from jaxgk.loops.plan import MAX_TASKS, Product
from jaxgk.loops.statement import Stage

TASK = ix.axis("task", MAX_TASKS)  # the number of the task that is running
SPLIT = ix.axis("split", MAX_TASKS)  # which share of a product's terms it has


@dataclasses.dataclass(frozen=True)
class Parallel:
    """`tasks` tasks share `count` rows, and run the stages on each block of them.

    Blocks of consecutive rows go by their `number`. With an `owner`, each task instead has a range of that index's
    values, and lists in `chosen` the rows that fall in it. Their order is then the same for any number of
    tasks, and so there is only one task for each thread.
    """

    count: int
    tasks: int
    slot: Index
    number: Index
    stages: list[Stage]
    owner: Index | None = None
    chosen: Buffer | None = None


@dataclasses.dataclass(frozen=True)
class MatrixTiles:
    """A product, a tile of registers at a time. The stage `stores` runs on the totals of each, for each split."""

    product: Product
    splits: int
    stores: Stage


Node = Parallel | MatrixTiles


@dataclasses.dataclass(frozen=True)
class Routine:
    """What one call runs, a node after another."""

    body: list[Node]
    inputs: list[Buffer]
    outputs: list[Buffer]  # the results, and then scratch
    aliases: dict[Buffer, Buffer]  # inputs that have the memory of an output
