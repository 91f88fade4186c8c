"""Moving vectors to and from buffers, in the cheapest way that their addresses allow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgk.backends.cpu.codegen import arithmetic
from jaxgk.backends.cpu.codegen.builder import Builder, Value, constant, mangled, sequence, type_name
from jaxgk.backends.cpu.codegen.transpose import has_squares, transposed
from jaxgk.backends.cpu.schedule.bounds import Homes
from jaxgk.backends.cpu.schedule.vectorize import LINE_BYTES, MAX_STRIDE
from jaxgk.loops.expr import BOOL, I32, I64, held_as
from jaxgk.loops.index import Buffer

ROOM = 32


class Address(NamedTuple):
    """The offset `base + shift + lane * stride + irregular[lane]`."""

    base: Value
    shift: int
    stride: int = 0
    irregular: Value | None = None
    is_roomy: bool = False  # whether a whole vector from there is in the function's own memory, whatever its mask

    def moved(self, shift: int) -> "Address":
        """Where an access starts that does not follow the lanes, and so may not be roomy."""
        return Address(self.base, self.shift + shift)


def _leading_lanes(mask: Value | None, lanes: int) -> int | None:
    """How many lanes are on, if that is known and they come first."""
    known = mask.known_lanes if mask else [1] * lanes
    return sum(known) if known and known == sorted(known, reverse=True) else None


class Memory:
    def __init__(self, builder: Builder, pointers: Callable[[Buffer], str], home: Homes, opaque_true: Value) -> None:
        """LLVM 22 writes too many bytes for a narrowing store whose mask it knows to be one lane.

        So it must not know any store's mask, and `opaque_true` is a condition that it cannot see to hold.
        """
        self._b, self._pointers, self._opaque_true = builder, pointers, opaque_true
        self.home = home
        self.roomy: set[str] = set()  # the buffers that have `ROOM` spare elements on each side

    def pointer(self, buffer: Buffer, address: Address, shift: int = 0) -> str:
        dtype = arithmetic.memory_type(buffer.dtype)
        start = self._b.pointer(self._pointers(buffer), dtype, address.base)
        return self._b.pointer(start, dtype, constant(address.shift + shift))

    def offsets(self, address: Address, lanes: int, dtype: np.dtype) -> Value:
        """The whole offset of each lane. What does not fit `dtype` along the way cancels in the end."""
        b = self._b
        total = arithmetic.convert(b, b.binary("add", address.base, address.shift), dtype)
        if lanes:
            total = b.binary("add", total, sequence([lane * address.stride for lane in range(lanes)], dtype))
        return b.binary("add", total, arithmetic.convert(b, address.irregular, dtype)) if address.irregular else total

    def prefetch(self, buffer: Buffer, address: Address, lines: int, is_soon: bool = True) -> None:
        for line in range(lines):
            pointer = self.pointer(buffer, address, line * LINE_BYTES // buffer.dtype.itemsize)
            self._b.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {3 if is_soon else 2}, i32 1)")

    def _near(self, buffer: Buffer, address: Address, lanes: int) -> str:
        """Where a whole vector can be loaded. One that crosses an end of its buffer is copied, lane by lane."""
        b, dtype = self._b, arithmetic.memory_type(buffer.dtype)
        first, copy = self.offsets(address, 0, I64), b.stack(dtype, lanes)
        crosses = b.binary("icmp uge", first, max(buffer.size - lanes + 1, 0))
        with b.when(crosses, is_rare=True), b.loop(constant(0), constant(lanes), is_entered=True) as lane:
            inside = b.intrinsic("umin", b.binary("add", first, lane), constant(buffer.size - 1))
            b.store(b.pointer(copy, dtype, lane), b.load(self.pointer(buffer, Address(inside, 0)), dtype))
        return b.named(f"select {crosses}, ptr {copy}, ptr {self.pointer(buffer, address)}")

    def _load(self, buffer: Buffer, address: Address, lanes: int, mask: Value | None) -> Value:
        dtype, pointer = arithmetic.memory_type(buffer.dtype), self.pointer(buffer, address)
        if mask is None:
            return self._b.load(pointer, dtype, lanes)
        if address.is_roomy or not self._b.host.masks_loads(dtype.itemsize):  # LLVM would branch for each lane
            whole = self._b.load(pointer if address.is_roomy else self._near(buffer, address, lanes), dtype, lanes)
            return self._b.select(mask, whole, Value("zeroinitializer", dtype, lanes))
        kind = type_name(dtype, lanes)
        # With the alignment as an operand, which LLVM 20 needs and later ones accept.
        call = f"@llvm.masked.load.{mangled(dtype, lanes)}.p0(ptr {pointer}, i32 {dtype.itemsize}"
        return Value(self._b.named(f"call {kind} {call}, {mask}, {kind} zeroinitializer)"), dtype, lanes)

    def _store(self, pointer: str, value: Value, mask: Value | None, is_roomy: bool) -> None:
        b = self._b
        if mask and is_roomy:  # a load soon after a masked store waits until that has reached the cache
            value, mask = b.select(mask, value, b.load(pointer, value.dtype, value.lanes)), None
        if mask is None:
            b.store(pointer, value)
        elif b.has_avx512:  # other masked stores take a cycle or a branch for each lane
            self._masked_store(pointer, value, mask)
        elif (count := _leading_lanes(mask, value.lanes)) is None:
            with b.when(has_gaps := b.any(b.binary("xor", mask, 1))):
                self._masked_store(pointer, value, mask)
            with b.when(b.binary("xor", has_gaps, 1)):
                b.store(pointer, value)
        elif count:
            b.store(pointer, b.shuffle([value], range(count)))

    def _masked_store(self, pointer: str, value: Value, mask: Value) -> None:
        mask = self._b.binary("and", mask, self._opaque_true)
        name = f"@llvm.masked.store.{mangled(value.dtype, value.lanes)}.p0"
        self._b.do(f"call void {name}({value}, ptr {pointer}, i32 {value.dtype.itemsize}, {mask})")

    def read(self, buffer: Buffer, address: Address, run: int, lanes: int, mask: Value | None) -> list[Value]:
        """The elements at `run` consecutive offsets from the address. Masked lanes touch nothing outside."""
        b, dtype = self._b, arithmetic.memory_type(buffer.dtype)
        if address.irregular is None and address.stride == 0 and not (mask and mask.lanes):
            pointers = [self.pointer(buffer, address, shift) for shift in range(run)]
            if mask:
                pointers = [b.shared(f"select {mask}, ptr {p}, ptr {self._pointers(buffer)}") for p in pointers]
            values = [b.splat(b.load(pointer, dtype), lanes) for pointer in pointers]
        elif mask and not mask.lanes and address.irregular is None and 0 < address.stride * lanes <= buffer.size - run:
            # The lanes are all off together, and a masked load would still fetch their lines and pages.
            start = Address(b.select(mask, self.offsets(address, 0, I64), constant(0)), 0, address.stride)
            values = self._read_vectors(buffer, start, run, lanes, None)
        else:
            values = self._read_vectors(buffer, address, run, lanes, mask and b.splat(mask, lanes))
        return [arithmetic.from_memory(b, value, buffer.dtype) for value in values]

    def _read_vectors(self, buffer: Buffer, address: Address, run: int, lanes: int, mask: Value | None) -> list[Value]:
        b, dtype, stride = self._b, arithmetic.memory_type(buffer.dtype), address.stride
        if address.irregular is None and stride == 1:
            return [self._load(buffer, address._replace(shift=address.shift + n), lanes, mask) for n in range(run)]
        if address.irregular is None and stride == -1:
            back, firsts = range(lanes - 1, -1, -1), (address.moved(shift + 1 - lanes) for shift in range(run))
            return [b.shuffle([self._load(buffer, at, lanes, mask and b.shuffle([mask], back))], back) for at in firsts]
        if (
            address.irregular is None
            and 1 < stride <= MAX_STRIDE
            and not (mask or has_squares(dtype.itemsize, run, lanes))
        ):
            # Whole vectors cover the span. The last is moved back so that it ends with the last element.
            span = stride * (lanes - 1) + run
            starts = [min(start, span - lanes) for start in range(0, span, lanes)]
            parts = [b.load(self.pointer(buffer, address, start), dtype, lanes) for start in starts]
            places = [place + (place // lanes * lanes - starts[place // lanes]) for place in range(span)]
            return [b.shuffle(parts, places[shift::stride][:lanes]) for shift in range(run)]
        is_gathered = run == 1 and (b.has_avx512 or not b.is_x86)
        if address.irregular is None and not is_gathered and (count := _leading_lanes(mask, lanes)):
            return self._by_lanes(dtype, [self.pointer(buffer, address, n % count * stride) for n in range(lanes)], run)
        offsets = self.offsets(address, lanes, I32 if buffer.size < 2**31 else I64)
        offsets = b.select(mask, offsets, constant(0, offsets.dtype)) if mask else offsets
        base = self._pointers(buffer)
        if not is_gathered:  # LLVM would take each lane out of a vector of pointers, at half the speed
            apart = self._apart(offsets) if run == 1 else [b.lane(offsets, lane) for lane in range(lanes)]
            return self._by_lanes(dtype, [b.pointer(base, dtype, at) for at in apart], run)
        kind, pointers_ = type_name(dtype, lanes), b.shared(f"getelementptr {type_name(dtype)}, ptr {base}, {offsets}")
        call = (
            f"@llvm.masked.gather.{mangled(dtype, lanes)}.v{lanes}p0(<{lanes} x ptr> {pointers_}, i32 {dtype.itemsize}"
        )
        return [Value(b.named(f"call {kind} {call}, <{lanes} x i1> splat (i1 1), {kind} poison)"), dtype, lanes)]

    def _by_lanes(self, dtype: np.dtype, pointers: list[str], run: int) -> list[Value]:
        parts = [self._b.load(pointer, dtype, run if run > 1 else 0) for pointer in pointers]
        return transposed(self._b, parts) if run > 1 else [self._b.vector(parts)]

    def _apart(self, offsets: Value) -> list[Value]:
        """Each lane's offset. They go through the stack, which is quicker than extracting them."""
        b, dtype = self._b, offsets.dtype
        b.store(array := b.stack(dtype, offsets.lanes), offsets)
        places = (b.pointer(array, dtype, constant(lane)) for lane in range(offsets.lanes))
        return [Value(b.named(f"load volatile {type_name(dtype)}, ptr {place}"), dtype) for place in places]

    def _update(self, buffer: Buffer, address: Address, value: Value, how: str | None, mask: Value | None) -> None:
        b, dtype = self._b, buffer.dtype
        if how not in (None, "set"):
            old = arithmetic.from_memory(b, self._load(buffer, address, value.lanes, mask), dtype)
            value = arithmetic.binary(b, str(how), old, arithmetic.convert(b, value, held_as(dtype)))
        stored = arithmetic.to_memory(b, value, dtype, how in (None, "set"))
        self._store(self.pointer(buffer, address), stored, mask, address.is_roomy)

    def write(self, buffer: Buffer, address: Address, values: list[Value], how: str | None, mask: Value | None) -> None:
        """Sets, or combines with, the elements at consecutive offsets. Lanes that collide take turns."""
        b, run, lanes = self._b, len(values), values[0].lanes
        if not lanes or (address.irregular is None and address.stride == 1):
            for shift, value in enumerate(values):
                self._update(buffer, address._replace(shift=address.shift + shift), value, how, mask)
            return
        count = _leading_lanes(mask, lanes) if address.irregular is None else None
        if count and (address.stride != run or has_squares(values[0].dtype.itemsize, run, lanes)):
            rows = transposed(b, values) if run > 1 else [b.lane(values[0], lane) for lane in range(count)]
            for lane, row in enumerate(rows[:count]):
                self._update(buffer, address.moved(lane * address.stride), row, how, None)
            return
        order = [shift * lanes + lane for lane in range(lanes) for shift in range(run)]
        if address.irregular is None and address.stride == run:
            for start in range(0, len(order), lanes):
                picks = order[start : start + lanes]
                part = mask and b.shuffle([mask], [pick % lanes for pick in picks])
                self._update(buffer, address.moved(start), b.shuffle(values, picks), how, part)
            return
        offsets = self.offsets(address, lanes, I32 if buffer.size < 2**31 else I64)
        offsets = b.select(mask, offsets, constant(-1, offsets.dtype)) if mask else offsets
        is_mixed = constant(True, BOOL)
        if address.irregular and how not in (None, "set") and lanes > 4:
            # Sorted indices send whole vectors to one place, and each turn would wait for the one before.
            first = b.lane(offsets, 0)
            is_mixed = b.binary("or", b.any(b.binary("icmp ne", offsets, first)), b.binary("icmp slt", first, 0))
            with b.when(b.binary("xor", is_mixed, 1)):
                totals = [
                    arithmetic.across_lanes(b, str(how), arithmetic.convert(b, v, held_as(buffer.dtype)))
                    for v in values
                ]
                self.write(buffer, Address(first, 0), totals, how, None)
        with b.when(is_mixed):
            self._write_in_turn(buffer, offsets, b.shuffle(values, order), how, mask is not None)

    def _write_in_turn(self, buffer: Buffer, offsets: Value, runs: Value, how: str | None, may_skip: bool) -> None:
        b, lanes, run, dtype = self._b, offsets.lanes, runs.lanes // offsets.lanes, runs.dtype
        spilled = arithmetic.to_memory(b, runs, dtype)
        offset_array, value_array = b.stack(offsets.dtype, lanes), b.stack(spilled.dtype, runs.lanes)
        b.store(offset_array, offsets)
        b.store(value_array, spilled)
        with b.loop(constant(0), constant(lanes), min(lanes, 4)) as first:
            for lane in (b.binary("add", first, step) for step in range(min(lanes, 4))):
                offset = b.load(b.pointer(offset_array, offsets.dtype, lane), offsets.dtype)
                with b.when(b.binary("icmp sge", offset, 0) if may_skip else constant(True, BOOL)):
                    source = b.pointer(value_array, spilled.dtype, b.binary("mul", lane, run))
                    value = arithmetic.from_memory(b, b.load(source, spilled.dtype, run if run > 1 else 0), dtype)
                    self._update(buffer, Address(offset, 0), value, how, None)
