"""The basic operations of expressions as LLVM instructions, on scalars and vectors alike."""

import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from jaxgk.backends.cpu.codegen.builder import Builder, Value, constant
from jaxgk.loops.expr import BF16, BOOL, F16, F32, I32, Expr, walk
from jaxgk.ops import functions

U8, U16 = np.dtype("u1"), np.dtype("u2")
# For floats, signed integers and unsigned ones.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{name: ("", name, name) for name in ("and", "or", "xor", "shl")},
}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "fma", "floor", "ceil", "round", "roundeven", "copysign")},
    "population_count": "ctpop",
}


def binary(b: Builder, op: str, x: Value, y: Value) -> Value:
    kind = x.dtype.kind
    if kind == "b":
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    if op not in ("max", "min"):
        return b.binary(_BINARY[op][{"f": 0, "i": 1}.get(kind, 2)], x, y)
    if kind != "f":
        return b.intrinsic(("s" if kind == "i" else "u") + op, x, y)
    return _extreme(b, op, x, y) if b.is_x86 else b.intrinsic(f"{op}imum", x, y)


def _extreme(b: Builder, op: str, x: Value, y: Value) -> Value:
    """With NaN from either side, and -0.0 below 0.0."""
    pick = functools.partial(better, b, op)
    x, y = (x, y) if y.name.startswith("%") else (y, x)
    if (known := x.known_float) == 0:
        is_winning = (math.copysign(1, known) > 0) == (op == "max")
        return b.select(b.binary("fcmp oge" if op == "max" else "fcmp ole", x, y), x, y) if is_winning else pick(x, y)
    if known is not None and not math.isnan(known):
        return pick(x, y)
    if _has_range(b, op, b.alike(x, y)[0]):
        return _of_many(b, op, b.alike(x, y), _in_pairs)
    bits = np.dtype(f"i{x.dtype.itemsize}")
    one, other = (b.cast("bitcast", value, bits) for value in (pick(x, y), pick(y, x)))
    either = b.binary("or", one, other)
    if op == "max":  # the sign is set only if both have it
        either = b.binary("xor", either, b.binary("and", b.binary("xor", one, other), np.iinfo(bits).min))
    return b.cast("bitcast", either, x.dtype)


def _has_range(b: Builder, op: str, x: Value) -> bool:
    """AVX-512 has an instruction for `max` and `min` that orders zeros. It passes NaN over, so that is looked for."""
    return b.has_avx512 and op in ("max", "min") and x.dtype.kind == "f" and x.lanes * x.dtype.itemsize <= 64


def _range(b: Builder, op: str, x: Value, y: Value) -> Value:
    lanes = max(x.lanes, 16 // x.dtype.itemsize)
    wide = (
        b.shuffle([v], [n % v.lanes for n in range(lanes)]) if v.lanes else b.in_first_lane(v, lanes) for v in (x, y)
    )
    first, second = (x, y) if x.lanes == lanes else wide
    bits, mask = 8 * lanes * x.dtype.itemsize, f"i{max(lanes, 8)} -1"
    name = f"@llvm.x86.avx512.mask.range.p{'s' if x.dtype == F32 else 'd'}.{bits}"
    arguments = f"{first}, {second}, i32 {5 if op == 'max' else 4}, {first}, {mask}" + ", i32 4" * (bits == 512)
    best = b.pure(f"call {first.type} {name}({arguments})", x.dtype, lanes)
    return best if x.lanes == lanes else b.shuffle([best], range(x.lanes)) if x.lanes else b.lane(best, 0)


def _in_pairs(meet: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    while len(values) > 1:
        values = [*map(meet, values[::2], values[1::2]), *values[len(values) // 2 * 2 :]]
    return values[0]


def better(b: Builder, op: str, x: Value, y: Value) -> Value:
    """x86's own instruction, which gives its second operand if they are both zero or either is NaN."""
    return b.select(b.binary("fcmp ogt" if op == "max" else "fcmp olt", x, y), x, y)


def _of_many(
    b: Builder, op: str, values: list[Value], fold: Callable[[Callable[..., Value], list[Value]], Value]
) -> Value:
    """The extremum of floats by the quick instruction. Its sign and any NaN are found beside it, and put in last."""
    dtype, bits = values[0].dtype, np.dtype(f"i{values[0].dtype.itemsize}")
    tests = [b.binary("fcmp uno", *pair) for pair in zip(values[::2], [*values[1::2], values[-1]], strict=False)]
    has_nan = _in_pairs(functools.partial(b.binary, "or"), tests)
    if _has_range(b, op, values[0]):
        best = fold(functools.partial(_range, b, op), values)
    else:  # a maximum is negative only if all are, and a minimum if any is
        how, other, mask = ("and", "or", np.iinfo(bits).max) if op == "max" else ("or", "and", np.iinfo(bits).min)
        signs = fold(functools.partial(b.binary, how), [b.cast("bitcast", value, bits) for value in values])
        best = b.cast("bitcast", fold(functools.partial(better, b, op), values), bits)
        best = b.cast("bitcast", b.binary(how, best, b.binary(other, signs, mask)), dtype)
    return b.select(has_nan if best.lanes else b.any(has_nan), constant(np.nan, dtype), best)


def _is_float_extremum(b: Builder, op: str, x: Value) -> bool:
    return b.is_x86 and op in ("max", "min") and x.dtype.kind == "f"


def meeting(b: Builder, op: str, values: list[Value]) -> Value:
    """Of values of one type, in a tree."""
    if len(values) > 2 and _is_float_extremum(b, op, values[0]):
        return _of_many(b, op, values, _in_pairs)
    return _in_pairs(functools.partial(binary, b, op), values)


def across_lanes(b: Builder, op: str, x: Value) -> Value:
    def in_halves(meet: Callable[..., Value], values: list[Value]) -> Value:
        (whole,) = values
        while (half := whole.lanes // 2) > 0:
            whole = meet(*(b.shuffle([whole], range(start, start + half)) for start in (0, half)))
        return b.lane(whole, 0)

    if _is_float_extremum(b, op, x):
        return _of_many(b, op, [x], in_halves)
    return in_halves(functools.partial(binary, b, op), [x])


def sums_across_lanes(b: Builder, vectors: list[Value]) -> list[Value]:
    """With the bits of `across_lanes`, but two vectors at a time share each step."""
    lanes, sums = vectors[0].lanes, dict[int, Value]()
    packed, width = [(vector, [number]) for number, vector in enumerate(vectors)], lanes
    while width > 1:
        block = min(max(width, 16 // vectors[0].dtype.itemsize), lanes)  # shuffles within 16 bytes are the quickest
        starts = [s + side + n for s in range(0, lanes, block) for side in (0, lanes) for n in range(0, block, width)]
        pairs, packed, width = itertools.batched(packed, 2), [], width // 2
        for (first, owners), (second, others) in ((pair[0], pair[-1]) for pair in pairs):
            halves = (b.shuffle([first, second], [s + h + n for s in starts for n in range(width)]) for h in (0, width))
            packed.append((binary(b, "add", *halves), [(owners + others)[start // (2 * width)] for start in starts]))
    for vector, owners in packed:
        sums |= {owner: b.lane(vector, owners.index(owner)) for owner in dict.fromkeys(owners)}
    return [sums[number] for number in range(len(vectors))]


def convert(b: Builder, x: Value, dtype: np.dtype) -> Value:
    is_wider = dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
    if x.dtype.kind != "f":
        signed = x.dtype.kind == "i"
        resize = "trunc" if not is_wider else "sext" if signed else "zext"
        return b.cast(resize if dtype.kind != "f" else "sitofp" if signed else "uitofp", x, dtype)
    if dtype.kind == "f":
        return b.cast("fpext" if is_wider else "fptrunc", x, dtype)
    limits, whole = np.iinfo(dtype), b.cast("fptosi" if dtype.kind == "i" else "fptoui", x, dtype)
    whole = b.select(b.binary("fcmp ogt", x, constant(limits.min, x.dtype)), whole, constant(limits.min, dtype))
    whole = b.select(b.binary("fcmp oge", x, constant(limits.max + 1, x.dtype)), constant(limits.max, dtype), whole)
    return b.select(b.binary("fcmp uno", x, x), constant(0, dtype), whole)


def _round_to_bfloat16(b: Builder, x: Value, may_be_any_nan: bool) -> Value:
    bits = b.cast("bitcast", x, I32)
    even = b.binary("and", b.binary("lshr", bits, 16), 1)
    rounded = b.cast("bitcast", b.binary("and", b.binary("add", b.binary("add", bits, 0x7FFF), even), -0x10000), F32)
    return b.select(b.binary("fcmp uno", x, x), constant(np.nan, F32), rounded) if may_be_any_nan else rounded


def memory_type(dtype: np.dtype) -> np.dtype:
    return U8 if dtype == BOOL else U16 if dtype == BF16 else dtype


def from_memory(b: Builder, x: Value, dtype: np.dtype) -> Value:
    if dtype == BF16:
        return b.cast("bitcast", b.binary("shl", b.cast("zext", x, I32), 16), F32)
    return b.binary("icmp ne", x, 0) if dtype == BOOL else b.cast("fpext", x, F32) if dtype == F16 else x


def to_memory(b: Builder, x: Value, dtype: np.dtype, is_rounded: bool = True) -> Value:
    if dtype == BF16:
        x = x if is_rounded else _round_to_bfloat16(b, x, True)
        return b.cast("trunc", b.binary("lshr", b.cast("bitcast", x, I32), 16), U16)
    return convert(b, x, memory_type(dtype))


def _out_of_line(b: Builder, name: str, x: Value) -> Value:
    """A rare path, as a function that all its uses share."""
    own, values = Builder(b.host), {(argument := Expr.make("argument", x.dtype)): x._replace(name="%x")}
    for node in walk(functions.expand([functions.RARE_PATHS[name](argument)])):
        values[node] = values.get(node) or emit(own, node, [values[arg] for arg in node.args])
    function = f"{x.type} @{name}.{x.dtype}.{x.lanes}"
    text = own.text(f"define internal {function}({values[argument]}) #0", str(values[node]))
    b.declarations.update([*own.declarations, text])
    return x._replace(name=b.named(f"call {function}({x})"))


def _libm(b: Builder, name: str, args: list[Value]) -> Value:
    """Calls the C library for each lane."""
    args = b.alike(*args)
    dtype, lanes, element = args[0].dtype, args[0].lanes, args[0]._replace(lanes=0).type
    name += "f" if dtype == F32 else ""
    b.declarations.add(f"declare {element} @{name}({', '.join([element] * len(args))})")

    def call(scalars: list[Value]) -> Value:
        # Without `nobuiltin`, LLVM would evaluate some calls itself, to other bits than the rest.
        return Value(b.named(f"call {element} @{name}({', '.join(map(str, scalars))}) nobuiltin"), dtype)

    if not lanes:
        return call(args)
    arrays = [b.stack(dtype, lanes) for _ in args]
    for array, arg in zip(arrays, args, strict=True):
        b.store(array, arg)
    with b.loop(constant(0), constant(lanes)) as lane:
        places = [b.pointer(array, dtype, lane) for array in arrays]
        b.store(places[0], call([b.load(place, dtype) for place in places]))
    return b.load(arrays[0], dtype, lanes)


def _rarely(b: Builder, name: str, condition: Value, *rest: Value) -> Value:
    *args, otherwise = rest
    otherwise = b.alike(otherwise, condition, *args)[0]
    result = b.variable(otherwise)
    with b.when(b.any(condition), is_rare=True):
        value = _out_of_line(b, name, *args) if name in functions.RARE_PATHS else _libm(b, name, args)
        b.set(result, b.select(condition, value, otherwise))
    return b.take(result)


def _is_short_divisor(node: Expr) -> bool:
    """A quotient by it is too far from any tie for an error of a few ulp squared to change how it rounds."""
    if node.op != "const" or node.dtype.kind != "f" or not 2.0**-32 < abs(node.constant) < 2.0**32:
        return False
    return (math.frexp(node.constant)[0] * 2 ** (np.finfo(node.dtype).nmant - 4)).is_integer()


def _by_two_products(b: Builder, x: Value, divisor: Value) -> Value:
    """The bits of a division in half its time, which is what a serial chain waits for."""
    kind, inverse = x.dtype.type, 1 / Fraction(divisor.known_float or 0)
    high = kind(inverse)
    high = np.nextafter(high, kind(0)) if abs(Fraction(float(high))) > abs(inverse) else high  # so both have one sign
    low = kind(inverse - Fraction(float(high)))
    quotient = b.intrinsic("fma", x, constant(high, x.dtype), b.binary("fmul", x, constant(low, x.dtype)))
    least = 4 * np.finfo(x.dtype).tiny / abs(low)  # below it, the small product underflows
    result = b.variable(quotient)
    is_tiny = b.binary("fcmp olt", b.intrinsic("fabs", x), constant(least, x.dtype))
    with b.when(is_tiny, is_rare=True):
        b.set(result, b.binary("fdiv", x, divisor))
    return b.take(result)


def emit(b: Builder, node: Expr, args: list[Value]) -> Value:
    """One operation that is neither a load nor an index."""
    op, kind = node.op, node.dtype.kind
    if op == "const":
        return constant(node.constant, node.dtype)
    x = args[0]
    if op == "div" and not x.lanes and _is_short_divisor(node.args[1]):
        return _by_two_products(b, *args)
    if op in _BINARY or op in ("max", "min"):
        return binary(b, op, *args)
    if op in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op], *args)
    match op:
        case "select":
            return b.select(*args)
        case "neg":
            return b.pure(f"fneg {x}", x.dtype, x.lanes) if kind == "f" else b.binary("sub", constant(0, x.dtype), x)
        case "abs":
            return b.intrinsic("fabs", x) if kind == "f" else b.intrinsic("abs", x, flag=", i1 0") if kind == "i" else x
        case "clz":
            return b.intrinsic("ctlz", x, flag=", i1 0")
        case "convert" if node.attr == "in range":
            return b.cast("fptosi" if kind == "i" else "fptoui", x, node.dtype)
        case "convert":
            return convert(b, x, node.dtype)
        case "bitcast":
            return b.cast("bitcast", x, node.dtype)
        case "narrow" if node.attr == F16:
            return b.cast("fpext", b.cast("fptrunc", x, F16), F32)
        case "narrow":
            return _round_to_bfloat16(b, x, not _is_bfloat16_arithmetic(node.args[0]))
        case "scale" if b.has_avx512 and args[1].lanes == x.lanes == 64 // x.dtype.itemsize:
            name = f"@llvm.x86.avx512.mask.scalef.p{'s' if x.dtype == F32 else 'd'}.512"
            return b.pure(f"call {x.type} {name}({x}, {args[1]}, {x}, i{x.lanes} -1, i32 4)", x.dtype, x.lanes)
        case "scale":
            return args[2]
        case "libm":
            return _libm(b, node.attr, args)
        case "rarely":
            return _rarely(b, node.attr, *args)
    raise NotImplementedError(f"the cpu back end has no instruction for {op}")


def _is_bfloat16_arithmetic(node: Expr) -> bool:
    """If so, any NaN that it gives has zeros in its low bits, and rounding cannot carry it into another value."""

    def is_exact(arg: Expr) -> bool:
        dtype = arg.attr if arg.op == "narrow" else arg.attr.dtype if arg.op == "load" else None
        return arg.constant == arg.constant if arg.op == "const" else dtype is not None and dtype == BF16

    return node.op in ("add", "sub", "mul", "div") and all(map(is_exact, node.args))
