"""Writes the text of one LLVM function, in the final form that the code generator takes."""

import contextlib
import functools
import operator
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgk.backends.cpu.host import Host
from jaxgk.loops.expr import BF16, BOOL, F16, F32, F64, I32, I64

_FLOATS = {F16: "half", F32: "float", F64: "double", BF16: "i16", BOOL: "i1"}
_ON_POSITIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
}
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'


@functools.cache
def type_name(dtype: np.dtype, lanes: int = 0) -> str:
    element = _FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {element}>" if lanes else element


def mangled(dtype: np.dtype, lanes: int) -> str:
    """The suffix of an overloaded intrinsic."""
    element = f"f{8 * dtype.itemsize}" if dtype in (F16, F32, F64) else type_name(dtype)
    return f"v{lanes}{element}" if lanes else element


class Value(NamedTuple):
    name: str
    dtype: np.dtype
    lanes: int = 0  # 0 for a scalar

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def known(self) -> int | None:
        """The value, if this is a constant integer."""
        return int(self.name) if self.name.lstrip("-").isdecimal() else None

    @property
    def known_float(self) -> float | None:
        found = re.fullmatch(r"(?:splat \(\w+ )?0x(\w{16})\)?", self.name)
        return struct.unpack(">d", bytes.fromhex(found[1]))[0] if found else None

    @property
    def known_lanes(self) -> list[int] | None:
        """The elements, if this is a `sequence`."""
        return [int(part.split()[1]) for part in self.name[1:-1].split(",")] if self.name.startswith("<") else None

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(value: Any, dtype: np.dtype = I64, lanes: int = 0) -> Value:
    text = "0x" + struct.pack(">d", value).hex() if dtype.kind == "f" else str(int(value))
    return Value(f"splat ({type_name(dtype)} {text})" if lanes else text, dtype, lanes)


def sequence(values: Sequence[int], dtype: np.dtype = I32) -> Value:
    return Value("<" + ", ".join([f"{type_name(dtype)} {value}" for value in values]) + ">", dtype, len(values))


class Builder:
    def __init__(self, host: Host) -> None:
        self.host, self.has_avx512, self.is_x86 = host, host.has("avx512dq"), host.is_x86
        self.declarations: set[str] = set()  # and the definitions of what it calls
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._known: dict[str, str] = {}  # the pure instructions that dominate this point
        self._block = "entry"
        self._variables: dict[str, Value] = {}  # what each holds at this point

    def text(self, header: str, result: str = "void") -> str:
        return "\n".join([header + " {", "entry:", *self._entry, *self._lines, f"ret {result}", "}"])

    @property
    def length(self) -> int:
        return len(self._lines)

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def named(self, instruction: str) -> str:
        name = "%" + self.fresh()
        self._lines.append(f"{name} = {instruction}")
        return name

    def shared(self, instruction: str) -> str:
        """The result of a pure instruction, which is emitted only if no earlier one has it."""
        if instruction not in self._known:
            self._known[instruction] = self.named(instruction)
        return self._known[instruction]

    def pure(self, instruction: str, dtype: np.dtype, lanes: int) -> Value:
        return Value(self.shared(instruction), dtype, lanes)

    def in_first_lane(self, value: Value, lanes: int) -> Value:
        return self.pure(f"insertelement {type_name(value.dtype, lanes)} undef, {value}, i64 0", value.dtype, lanes)

    def vector(self, scalars: Sequence[Value]) -> Value:
        whole = self.in_first_lane(scalars[0], len(scalars))
        for lane, scalar in enumerate(scalars[1:], 1):
            whole = self.pure(f"insertelement {whole}, {scalar}, i64 {lane}", whole.dtype, whole.lanes)
        return whole

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes or not lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.dtype, lanes)
        first = self.in_first_lane(value, lanes)
        return self.pure(
            f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer", value.dtype, lanes
        )

    def alike(self, *values: Value) -> list[Value]:
        lanes = max([value.lanes for value in values])
        return [self.splat(value, lanes) for value in values]

    def binary(self, op: str, a: Value, b: Value | int) -> Value:
        a, b = self.alike(a, b if isinstance(b, Value) else constant(b, a.dtype))
        if op in _ON_POSITIONS and a.dtype == I64 and b.known is not None:
            if op != "urem" and b.known == (op in ("mul", "udiv")):
                return a
            if a.known is not None and abs(result := _ON_POSITIONS[op](a.known, b.known)) < 2**63:
                return constant(result)
        return self.pure(f"{op} {a}, {b.name}", BOOL if "cmp" in op else a.dtype, a.lanes)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        lanes = max(condition.lanes, if_true.lanes, if_false.lanes)
        if_true, if_false = self.splat(if_true, lanes), self.splat(if_false, lanes)
        return self.pure(f"select {condition}, {if_true}, {if_false}", if_true.dtype, lanes)

    def cast(self, op: str, value: Value, dtype: np.dtype) -> Value:
        target = type_name(dtype, value.lanes)
        return (
            value._replace(dtype=dtype)
            if target == value.type
            else self.pure(f"{op} {value} to {target}", dtype, value.lanes)
        )

    def intrinsic(self, name: str, *args: Value, flag: str = "") -> Value:
        first, *_ = values = self.alike(*args)
        call = (
            f"call {first.type} @llvm.{name}.{mangled(first.dtype, first.lanes)}({', '.join(map(str, values))}{flag})"
        )
        return self.pure(call, first.dtype, first.lanes)

    def shuffle(self, parts: Sequence[Value], picks: Sequence[int]) -> Value:
        """Elements of the concatenation of vectors of one type."""
        if len(parts) == 1 and (known := parts[0].known_lanes):
            return sequence([known[pick] for pick in picks], parts[0].dtype)
        while len(parts) > 2:
            padded = [*parts, parts[-1]] if len(parts) % 2 else parts
            parts = [self.shuffle(padded[i : i + 2], range(2 * parts[0].lanes)) for i in range(0, len(padded), 2)]
        return self.pure(f"shufflevector {parts[0]}, {parts[-1]}, {sequence(picks)}", parts[0].dtype, len(picks))

    def lane(self, value: Value, number: int) -> Value:
        return self.pure(f"extractelement {value}, i64 {number}", value.dtype, 0)

    def any(self, mask: Value) -> Value:
        return self.pure(f"call i1 @llvm.vector.reduce.or.v{mask.lanes}i1({mask})", BOOL, 0) if mask.lanes else mask

    def stack(self, dtype: np.dtype, count: int = 0) -> str:
        name = "%" + self.fresh()
        kind = f"[{count} x {type_name(dtype)}]" if count else type_name(dtype)
        self._entry.append(f"{name} = alloca {kind}, align {64 if count else dtype.itemsize}")
        return name

    def variable(self, initial: Value) -> str:
        """A name for a value that changes. It lasts until `take`, or the end of the enclosing block."""
        self._variables[name := self.fresh()] = initial
        return name

    def get(self, variable: str) -> Value:
        return self._variables[variable]

    def take(self, variable: str) -> Value:
        return self._variables.pop(variable)

    def set(self, variable: str, value: Value) -> None:
        self._variables[variable] = value

    def pointer(self, base: str, dtype: np.dtype, offset: Value) -> str:
        return base if offset.name == "0" else self.shared(f"getelementptr {type_name(dtype)}, ptr {base}, {offset}")

    def load(self, pointer: str, dtype: np.dtype, lanes: int = 0) -> Value:
        return Value(self.named(f"load {type_name(dtype, lanes)}, ptr {pointer}, align {dtype.itemsize}"), dtype, lanes)

    def store(self, pointer: str, value: Value) -> None:
        if value.lanes and value.name.startswith("%"):
            # LLVM 22 turns a select that keeps old elements into a masked store, which AMD's AVX2 takes long over.
            value = value._replace(name=self.named(f"freeze {value}"))
        self.do(f"store {value}, ptr {pointer}, align {value.dtype.itemsize}")

    def copy(self, to: str, source: str, nbytes: int) -> None:
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, i64 {nbytes}, i1 0)")

    def free_registers(self) -> None:
        """Sends all vectors to the stack. LLVM would sooner spill the sums of the next loop than a constant."""
        names = ",".join(f"~{{{'xmm' if self.is_x86 else 'v'}{number}}}" for number in range(self.host.registers))
        self.do(f'call void asm sideeffect "", "{names}"()')

    def _begin(self, branch: str, block: str) -> None:
        self.do(f"br {branch}\n{block}:")
        self._block = block

    def leave(self, result: str) -> None:
        """Returns early. Nothing reaches what follows."""
        self._block = self.fresh()
        self.do(f"ret {result}\n{self._block}:")

    def _phi(self, first: Value, first_block: str, last: Value, last_block: str) -> str:
        return f"phi {first.type} [{first.name}, %{first_block}], [{last.name}, %{last_block}]"

    @contextlib.contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        if condition.known:
            yield
            return
        label, known, before, skipping = self.fresh(), dict(self._known), dict(self._variables), self._block
        self._begin(f"{condition}, label %{label}, label %{label}.end{_RARELY * is_rare}", label)
        yield
        last = self._block
        self._begin(f"label %{label}.end", f"{label}.end")
        for name, old in before.items():
            if (new := self._variables[name]) != old:
                before[name] = old._replace(name=self.named(self._phi(old, skipping, new, last)))
        self._known, self._variables = known, before

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value], is_entered: bool = False) -> Iterator[None]:
        """A while loop, with its test at the bottom."""
        with self.when(constant(True, BOOL) if is_entered else condition()):
            head, before, entering = self.fresh(), self._variables, self._block
            self._begin(f"label %{head}", head)
            heads = {name: value._replace(name="%" + self.fresh()) for name, value in before.items()}
            self._variables, phis = dict(heads), len(self._lines)
            self.do("")
            yield
            again = condition()
            self._lines[phis] = "\n".join(
                f"{value.name} = {self._phi(before[name], entering, self._variables[name], self._block)}"
                for name, value in heads.items()
            )
            self._begin(f"{again}, label %{head}, label %{head}.end", f"{head}.end")

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1, is_entered: bool = False) -> Iterator[Value]:
        length = self.binary("sub", stop, start).known
        if length is not None and 0 < length <= step:
            yield start
            return
        counter = self.variable(start)
        with self.repeat(lambda: self.binary("icmp slt", self.get(counter), stop), is_entered or (length or 0) > 0):
            yield (position := self.take(counter))
            self.set(counter, self.binary("add nsw", position, step))
        self.take(counter)
