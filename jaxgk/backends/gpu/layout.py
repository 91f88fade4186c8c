"""How the threads of a block share the points of one stage."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxgk.backends.gpu.lanes import THREAD, THREADS
from jaxgk.loops import index as ix
from jaxgk.loops.expr import walk
from jaxgk.loops.index import SHORT, Index, points
from jaxgk.loops.statement import Stage, roots

UNROLL = 4
MAX_NODES = 1500  # of a stage once it is unrolled


class Share(NamedTuple):
    """An axis is at `(step * threads + thread) * unroll + copy`, and `thread` is some bits of the thread's number."""

    step: Index
    threads: int
    lowest_bit: int  # as a power of two
    unroll: int

    @property
    def thread(self) -> Index:
        return THREAD // self.lowest_bit % self.threads

    def position(self, copy: int) -> Index:
        return (self.step * self.threads + self.thread) * self.unroll + copy


Layout = dict[Index, Share]  # in the order of the loops, outermost first


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _coalescing(stage: Stage) -> dict[Index, float]:
    """For each axis, how much traffic with device memory is contiguous along it."""
    accesses = [(node.attr, node.args[0]) for node in walk(roots(stage)) if node.op == "load"]
    accesses += [(statement.buffer, statement.offset) for statement in stage]
    traffic = dict.fromkeys(stage[0].axes, 0.0)
    for axis, (buffer, offset) in itertools.product(traffic, accesses):
        if 0 < abs(offset.stride(axis) or 0) <= SHORT:
            traffic[axis] += points(offset.axes & traffic.keys()) * (0.1 if buffer.is_local else 1)
    return traffic


def choose(stage: Stage, slot: Index) -> Layout:
    if not stage[0].axes:
        return {}
    traffic, budget = _coalescing(stage), MAX_NODES // len(walk(roots(stage)))
    fastest = max(reversed(traffic), key=traffic.__getitem__)
    others = [axis for axis in reversed(traffic) if axis is not fastest]
    unrolls = {fastest: next(n for n in (UNROLL, 2, 1) if n == 1 or (fastest.extent % n == 0 and n <= budget))}
    threads, free = {}, THREADS
    for axis in [fastest, *others]:
        threads[axis] = min(free, _power_of_two_above(axis.extent // unrolls.get(axis, 1)))
        free //= threads[axis]
    threads[fastest] *= free  # those past its end are masked
    # Several rows at once share their loads, keep more of them in flight, and let equal indices meet early.
    if slot in others and slot.extent >= UNROLL * threads[slot] and budget >= UNROLL * unrolls[fastest]:
        unrolls[slot] = UNROLL
    shares, bit = {}, 1
    for axis in [fastest, *others]:
        unroll = unrolls.get(axis, 1)
        steps = -(-axis.extent // (threads[axis] * unroll))
        shares[axis] = Share(ix.axis(f"step.{axis.name}", steps), threads[axis], bit, unroll)
        bit *= threads[axis]
    # The loops along which most terms meet go inside, so that they meet in registers.
    order = sorted(traffic, key=lambda axis: sum(axis not in statement.address_axes for statement in stage))
    return {axis: shares[axis] for axis in order}


def copies(layout: Layout, axes: list[Index]) -> Iterator[dict[Index, int]]:
    for numbers in itertools.product(*(range(layout[axis].unroll) for axis in axes)):
        yield dict(zip(axes, numbers, strict=True))
