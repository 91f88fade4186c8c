"""How the threads share a sort: whole rows if there are enough, and else blocks of a row and then their merges."""

import enum
from collections.abc import Iterator

from jaxgk.backends.cpu.host import Host
from jaxgk.loops.index import Buffer
from jaxgk.loops.tree import Sort, SortPhase
from jaxgk.planning.targets import cpu


class Step(enum.Enum):
    SORT = "a whole block"
    START = "a block that fits in registers"
    MIRROR = "the first stages of a merge"
    HALVE = "later stages"
    FINISH = "the last stages, in registers"
    DESCEND = "all the stages that a block has left"
    TAKE_TAIL = "puts a row's last few words in a whole vector"
    RETURN_TAIL = "puts them back"


def depth(host: Host) -> int:
    """How many stages run on vectors that are in registers."""
    return host.registers.bit_length() - 2


def phases(sort: Sort, host: Host, is_alone: bool) -> Iterator[SortPhase]:
    lanes, bits, target = host.vector_bytes // sort.buffer.dtype.itemsize, depth(host), cpu().inside_a_kernel
    vectors = -(-sort.length // lanes)
    top = (vectors - 1).bit_length()
    tasks = 1 if is_alone else target.tasks_for(sort.buffer.nbytes * (top + 4) ** 2 / 8, target.max_tasks)
    own = max(top - (-(-tasks // sort.rows) - 1).bit_length() * (sort.rows < 2 * target.cores), 2 * bits)
    if own >= top:
        yield SortPhase(
            sort, Step.SORT if top > bits else Step.START, top, top * (top <= bits), tasks=min(tasks, sort.rows)
        )
        return
    tails = Buffer(f"{sort.buffer.name}.tails", sort.buffer.dtype, sort.rows * lanes)

    def phase(step: Step, level: int, count: int = 0) -> SortPhase:
        blocks, shares = -(-vectors // (1 << level)), 1 << max(level - own, 0)
        return SortPhase(sort, step, level, count, blocks, shares, tails, min(tasks, sort.rows * blocks * shares))

    yield SortPhase(sort, Step.TAKE_TAIL, top, tails=tails)
    yield phase(Step.SORT, own)
    for level in range(own + 1, top + 1):
        yield phase(Step.MIRROR, level, first := (level - 1) % bits + 1)
        level -= first
        while level > own:
            yield phase(Step.HALVE, level, bits)
            level -= bits
        yield phase(Step.DESCEND, level)
    yield SortPhase(sort, Step.RETURN_TAIL, top, tails=tails)
