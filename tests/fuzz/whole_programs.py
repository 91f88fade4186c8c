"""Random programs, built together with their values in NumPy.

Every value is a whole number that its type holds exactly, and so is every partial sum. Results are then the same
in any order of evaluation, and one lost or doubled term shows.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgk

DTYPES = ["float32"] * 5 + ["float64", "float16", "bfloat16", "int32", "int32", "int8", "uint8", "int16", "int64"]
DTYPES += ["uint32", "bool"]
EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 67, 130, 257, 600, 2311]
MAX_SIZE = 60_000
EXACT_UP_TO = {"bfloat16": 256, "float16": 2048, "int8": 127, "uint8": 255, "int16": 32767, "bool": 1}


class Rejected(Exception):
    """The step does not fit the values at hand."""


def require(condition):
    if not condition:
        raise Rejected


class Value:
    def __init__(self, number, array, dtype):
        self.number, self.array, self.dtype = number, array, dtype
        self.shape, self.ndim = array.shape, array.ndim


class Builder:
    def __init__(self, seed, longest, dtype):
        self.rng = np.random.default_rng(seed)
        self.extents = [int(n) for n in self.rng.choice([n for n in EXTENTS if n <= longest], 4)]
        self.dtype = dtype or self.pick(DTYPES)
        self.values, self.steps, self.arguments, self.used = [], [], [], set()

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _add(self, array, dtype, step):
        self.values.append(Value(len(self.values), np.asarray(array, np.float64), dtype))
        self.steps.append(step)
        return self.values[-1]

    def argument(self, shape, dtype, low=-3, high=4):
        require(math.prod(shape) <= MAX_SIZE)
        low, high = (0, 2) if dtype == "bool" else (max(low, 0), high) if dtype.startswith("u") else (low, high)
        array, position = self.rng.integers(low, high, shape), len(self.arguments)
        self.arguments.append(np.asarray(array).astype(jnp.dtype(dtype)))
        value = self._add(array, dtype, lambda args, _: args[position])
        self.used.add(value.number)
        return value

    def any(self):
        arrays = [value for value in self.values if value.ndim]
        if not arrays or self.rng.random() < 0.05:
            return self.argument([self.pick(self.extents) for _ in range(self.pick([1, 2, 2, 2, 3, 3, 4]))], self.dtype)
        return self.pick(arrays[-2:] if self.rng.random() < 0.6 else arrays)

    def like(self, shape, dtype):
        """A value that broadcasts to `shape`, by preference one that exists."""
        fitting = [v for v in self.values if v.ndim <= len(shape) and v.dtype == dtype]
        fitting = [v for v in fitting if all(a in (1, b) for a, b in zip(v.shape[::-1], shape[::-1], strict=False))]
        if fitting and self.rng.random() < 0.75:
            return self.pick(fitting)
        return self.argument([n if self.rng.random() < 0.7 else 1 for n in shape], dtype)

    def apply(self, function, *operands, reference=None, dtype=None, bound=None):
        """Adds `function(xp, *operands)`, unless the result or the `bound` on its partial sums is out of range."""
        dtype, arrays = dtype or operands[0].dtype, [operand.array for operand in operands]
        result = np.asarray(reference(*arrays) if reference else function(np, *arrays), np.float64)
        largest = max(np.abs(result).max(initial=0), 0 if bound is None else np.max(bound, initial=0))
        require(result.size <= MAX_SIZE and largest <= EXACT_UP_TO.get(dtype, 2**23))
        require(result.min(initial=0) >= 0 or (dtype[0] not in "u" and dtype != "bool"))
        numbers = [operand.number for operand in operands]
        self.used.update(numbers)
        return self._add(result, dtype, lambda _, values: function(jnp, *(values[n] for n in numbers)).astype(dtype))

    def number(self):
        x = self.any()
        return self.apply(lambda xp, x: x, x, dtype="int32") if x.dtype == "bool" else x

    def indices(self, shape, extent):
        return self.argument(shape, self.pick(["int32", "int32", "uint32", "int64"]), -2, extent + 2)

    def elementwise(self):
        x = self.number()
        function = self.pick(
            [
                lambda xp, x, y: x + y,
                lambda xp, x, y: x - y,
                lambda xp, x, y: x * y,
                lambda xp, x, y: xp.maximum(x, y),
                lambda xp, x, y: xp.minimum(abs(x), y),
                lambda xp, x, y: xp.where(x > y, x, y + 1),
                lambda xp, x, y: xp.fmod(x, xp.clip(y, 2, 5)),
                lambda xp, x, y: xp.sign(x) + xp.clip(y, 0, 2) ** 2,
            ]
        )
        self.apply(function, x, self.like(x.shape, x.dtype))

    def elementary(self):
        x = self.number()
        name = self.pick(["exp", "tanh", "sin", "cos", "log1p", "sqrt"])

        def function(xp, x):
            return xp.floor(getattr(xp, name)(xp.clip(x, 0, 5).astype("float32")) * 3 + 0.3)

        self.apply(function, x)

    def convert(self):
        x, dtype = self.any(), self.pick(DTYPES)
        self.apply(lambda xp, x: x > 0 if dtype == "bool" else x, x, dtype=dtype)

    def outer(self):
        x = self.number()
        axis = self.rng.integers(x.ndim)
        require(x.array.size * x.shape[axis] <= MAX_SIZE)
        self.apply(lambda xp, x: xp.maximum(xp.expand_dims(x, axis), xp.expand_dims(x, axis + 1) * 2), x)

    def view(self):
        x = self.any()
        axis, order = int(self.rng.integers(x.ndim)), tuple(self.rng.permutation(x.ndim))
        start, step, shift = self.rng.integers(x.shape[axis]), self.pick([1, 1, 2, 3, 9]), int(self.rng.integers(-5, 5))
        factor = self.pick([n for n in range(1, 70) if x.array.size % n == 0])
        widths = [(self.pick([0, 1, 2]), self.pick([0, 1, 17])) if d == axis else (0, 0) for d in range(x.ndim)]
        function = self.pick(
            [
                lambda xp, x: x.transpose(order),
                lambda xp, x: x[(slice(None),) * axis + (slice(start, None, step),)],
                lambda xp, x: xp.flip(x, axis),
                lambda xp, x: xp.roll(x, shift, axis),
                lambda xp, x: x.reshape(-1, factor),
                lambda xp, x: x.reshape(factor, -1),
                lambda xp, x: x.reshape(*x.shape[:axis], -1),
                lambda xp, x: xp.pad(x, widths, constant_values=1),
                lambda xp, x: xp.concatenate([x, xp.flip(x, 0)], axis),
                lambda xp, x: xp.stack([x, xp.flip(x, -1), x], axis + 1),
                lambda xp, x: xp.array_split(x, 2, axis)[0],
                lambda xp, x: xp.tile(x, 2),
                lambda xp, x: xp.broadcast_to(x, (3, *x.shape)),
                lambda xp, x: xp.where(xp.arange(x.shape[-1]) % 3 > 0, x, xp.zeros_like(x)),
            ]
        )
        self.apply(function, x)

    def reduce(self):
        x = self.number()
        axes = tuple(int(d) for d in self.rng.permutation(x.ndim)[: self.pick([1, 1, 1, 2, 4])])
        how, keep = self.pick(["sum", "sum", "sum", "max", "min", "any", "argmax", "argmin"]), self.rng.random() < 0.6
        where = axes[0] if how.startswith("arg") else axes
        bound = abs(x.array).sum(axes) if how == "sum" and not x.dtype.endswith("float16") else None
        total = self.apply(lambda xp, x: getattr(xp, how)(x, where, keepdims=keep), x, bound=bound)
        if keep and self.rng.random() < 0.7:
            self.apply(lambda xp, x, total: xp.maximum(x * 2, total), x, total)

    def product(self):
        x = self.number()
        axis = int(self.rng.integers(x.ndim))
        y = self.argument([x.shape[axis], *[self.pick([2, 3, 8, 20])] * self.pick([0, 1])], x.dtype, -1, 2)
        bound = np.tensordot(abs(x.array), abs(y.array), (axis, 0))
        self.apply(lambda xp, x, y: xp.tensordot(x, y, (axis, 0)), x, y, bound=bound)

    def gather(self):
        x, mode = self.any(), self.pick(["clip", "fill"])
        axis = int(self.rng.integers(x.ndim))
        extent, is_batched = x.shape[axis], self.rng.random() < 0.3
        shape = [self.pick(self.extents) for _ in range(self.pick([1, 1, 2]))]
        i = self.indices([shape[0] if d == axis else n for d, n in enumerate(x.shape)] if is_batched else shape, extent)
        require(x.array.size // extent * i.array.size <= MAX_SIZE or is_batched)

        def reference(x, i):
            i = np.where(i < 0, i + extent, i).astype(int)
            padded = np.pad(x, [(int(d == axis),) * 2 for d in range(x.ndim)], "edge" if mode == "clip" else "constant")
            return (np.take_along_axis if is_batched else np.take)(padded, i.clip(-1, extent) + 1, axis)

        def function(_, x, i):
            fill = {"fill_value": 0} if mode == "fill" else {}
            if is_batched:
                return jnp.take_along_axis(x, i, axis, mode=mode, **fill)
            return x.at[(slice(None),) * axis + (i,)].get(mode=mode, **fill)

        self.apply(function, x, i, reference=reference)

    def scatter(self):
        updates, how, bins = self.number(), self.pick(["add", "add", "add", "max", "min"]), self.pick(self.extents)
        lead = self.pick([1, 1, updates.ndim])
        i, shape = self.indices(updates.shape[:lead], bins), (bins, *updates.shape[lead:])
        is_segment_sum, base = self.rng.random() < 0.5, self.like(shape, updates.dtype)
        require(math.prod(shape) <= MAX_SIZE)

        def start(xp, base):
            return xp.zeros(shape, base.dtype) if is_segment_sum else xp.broadcast_to(base, shape)

        def reference(base, i, updates):
            result, i = start(np, base).copy(), np.where(i < 0, i + bins, i).astype(int)
            keep = (i >= 0) & (i < bins)
            {"add": np.add, "max": np.maximum, "min": np.minimum}[how].at(result, i[keep], updates[keep])
            return result

        bound = reference(abs(base.array), i.array, abs(updates.array))
        function = lambda xp, base, i, updates: getattr(start(xp, base).at[i], how)(updates, mode="drop")  # noqa: E731
        self.apply(function, base, i, updates, reference=reference, bound=bound)

    def assign(self):
        x = self.any()
        width, at = int(self.rng.integers(1, len(x.array) + 1)), self.argument([], "int32", 0, len(x.array) + 2)

        def reference(x, at):
            result, first = x.copy(), min(int(at), len(x) - width)
            result[first : first + width] = x[first : first + width][::-1]
            return result

        def function(_, x, at):
            return lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, at, width)[::-1], at, 0)

        self.apply(function, x, at, reference=reference)

    def diamond(self):
        """One path from a value goes through something unfusable, and meets the other again."""
        x = self.number()
        function = self.pick([lambda xp, x: xp.sort(x, -1), lambda xp, x: x if xp is np else jaxgk.keep(x)])
        self.apply(lambda xp, x, y: xp.maximum(x, y), x, self.apply(function, x))

    def loop(self):
        x, kind = self.number(), self.pick(["scan", "while", "cond"])
        fixed = self.like(x.shape, x.dtype)

        def step(xp, x, fixed):
            return xp.clip(xp.maximum(xp.flip(x, 0), fixed) + (x > 0).sum(0).clip(0, 2).astype(x.dtype), 0, 9)

        def function(xp, x, fixed):
            x = xp.clip(x, 0, 9)
            if xp is np:
                return step(np, step(np, x, fixed), fixed)
            if kind == "scan":
                return lax.scan(lambda x, _: (step(xp, x, fixed), None), x, length=2)[0]
            if kind == "while":
                return lax.while_loop(lambda c: c[1] < 2, lambda c: (step(xp, c[0], fixed), c[1] + 1), (x, 0))[0]
            return lax.cond(x.min() >= 0, lambda x: step(xp, step(xp, x, fixed), fixed), lambda x: x, x)

        self.apply(function, x, fixed)


STEPS = ["elementwise"] * 5 + ["view"] * 4 + ["reduce"] * 4 + ["gather", "scatter"] * 2
STEPS += ["elementary", "convert", "outer", "product", "assign", "diamond", "loop"]


def build(seed, steps, longest=EXTENTS[-1], dtype=None):
    """A function, its arguments, and its results in float64."""
    builder = Builder(seed, longest, dtype)
    for step in steps:
        for _ in range(4):
            try:
                getattr(builder, step)()
            except Rejected:
                continue
            break
    results = [v for v in builder.values if v.number not in builder.used or builder.rng.random() < 0.1]

    def function(*args):
        values = []
        for step in builder.steps:
            values.append(step(args, values))
        return [values[result.number] for result in results]

    return function, builder.arguments, [result.array for result in results]


def as_float64(results):
    return [np.asarray(result).astype(np.float64) for result in jax.tree.leaves(results)]
