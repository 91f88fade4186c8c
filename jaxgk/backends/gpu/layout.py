"""How the threads of a block share the points of one stage."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxgk.backends.gpu.lanes import WARP
from jaxgk.loops import index as ix
from jaxgk.loops.expr import walk
from jaxgk.loops.index import SHORT, Index, points
from jaxgk.loops.statement import Stage, loads, roots

UNROLL = 4
MAX_NODES = 1500  # of a stage once it is unrolled


class Share(NamedTuple):
    """At each step, each of the threads along an axis takes `unroll` points of it."""

    step: Index
    thread: Index  # some bits of the thread's number
    lowest_bit: int  # as a power of two
    unroll: int
    is_spread: bool  # whether a thread's points are as far apart as there are threads, or else are neighbours
    lead: Index = ix.ZERO  # how far before the axis the first thread starts

    @property
    def threads(self) -> int:
        return self.thread.extent

    def position(self, copy: int) -> Index:
        if self.is_spread:
            return (self.step * self.unroll + copy) * self.threads + self.thread
        return (self.step * self.threads + self.thread) * self.unroll + copy - self.lead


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


def _lead(stage: Stage, along: Index) -> Index | None:
    """How far the block's one row lies past an aligned vector, if the stage only sums that row."""
    rows = [n for n in loads(stage) if not n.attr.is_local and n.args[0].stride(along) == 1]
    largest = max(rows, key=lambda node: node.attr.nbytes, default=None)
    if not largest or largest.attr.size % UNROLL or any(not s.combine or along in s.address_axes for s in stage):
        return None
    start = largest.args[0] - along
    if any(atom.op != "axis" or atom in stage[0].axes for atom, _ in start.terms):
        return None
    odd = ix.affine([(atom, factor % UNROLL) for atom, factor in start.terms], start.shift % UNROLL)
    return odd - odd // UNROLL * UNROLL  # and not a remainder, so that offsets are seen to be multiples


def choose(stage: Stage, thread: Index, slot: Index) -> Layout:
    if not stage[0].axes:
        return {}
    traffic, budget = _coalescing(stage), MAX_NODES // len(walk(roots(stage)))
    fastest = max(reversed(traffic), key=traffic.__getitem__)
    others = [axis for axis in reversed(traffic) if axis is not fastest]
    # Rows of an odd width start anywhere. Where vectors cannot be aligned, a thread still has several loads in flight.
    is_odd = fastest.extent % 2 == 1 and fastest.extent >= UNROLL * WARP
    lead = _lead(stage, fastest) if is_odd and budget >= UNROLL else None
    fits = (n for n in (UNROLL, 2) if n <= budget and (is_odd or fastest.extent % n == 0))
    unrolls, threads, free = {fastest: next(fits, 1)}, {}, thread.extent
    # The fewer threads share a sum, the less they exchange, and those of one warp need no barrier.
    is_summed = any(s.combine and fastest not in s.address_axes and slot in s.address_axes for s in stage)
    most = {fastest: max(free // slot.extent, WARP)} if is_summed and slot in others else {}
    for axis in [fastest, *others]:
        threads[axis] = min(free, most.get(axis, free), _power_of_two_above(axis.extent // unrolls.get(axis, 1)))
        free //= threads[axis]
    threads[fastest] *= free  # those past its end are masked
    # Several rows at once share their loads, keep more of them in flight, and let equal indices meet early.
    if slot in others and slot.extent >= UNROLL * threads[slot] and budget >= UNROLL * unrolls[fastest]:
        unrolls[slot] = UNROLL
    shares, bit = {}, 1
    for axis in [fastest, *others]:
        unroll = unrolls.get(axis, 1)
        own_lead = lead if axis is fastest else None
        steps = -(-(axis.extent + (unroll - 1) * bool(own_lead)) // (threads[axis] * unroll))
        step, is_spread = ix.axis(f"step.{axis.name}", steps), is_odd and axis is fastest and not lead
        shares[axis] = Share(step, thread // bit % threads[axis], bit, unroll, is_spread, own_lead or ix.ZERO)
        bit *= threads[axis]
    # The loops along which most terms meet go inside, so that they meet in registers.
    order = sorted(traffic, key=lambda axis: sum(axis not in statement.address_axes for statement in stage))
    return {axis: shares[axis] for axis in order}


def copies(layout: Layout, axes: list[Index]) -> Iterator[dict[Index, int]]:
    for numbers in itertools.product(*(range(layout[axis].unroll) for axis in axes)):
        yield dict(zip(axes, numbers, strict=True))
