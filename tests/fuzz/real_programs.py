"""Random programs on real floats, where rounding shows.

Values stay near 1 in size, so one tolerance suits them all. Whatever is discontinuous either depends on the arguments
alone, or is a claim that must hold exactly, such as that each row has an element equal to its maximum.
"""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DTYPES = ["float32"] * 8 + ["float64", "bfloat16", "float16"]
ODD_TYPES = ["bool", "int4", "int8", "uint16", "float8_e4m3fn", "float8_e5m2", "complex64", "bfloat16", "float16"]
SIDES = [3, 17, 64, 67, 130, 257, 600, 1031, 1500]
MAPS = [
    lambda x, y: x * y + y * 0.3,
    lambda x, y: jnp.tanh(x * 0.7 + y),
    lambda x, y: jnp.exp(-x * x) - y * 0.5,
    lambda x, y: jnp.sin(x) * y + x * 0.1,
    lambda x, y: x / (1 + y * y),
    lambda x, y: jnp.sqrt(1 + x * x) * 0.5 - y * 0.4,
    lambda x, y: jax.nn.sigmoid(x) + jnp.log1p(y * y) * 0.3,
    lambda x, y: (1 + x * x) ** -1.5 + y * 0.5,
    lambda x, y: jax.scipy.special.gammaln(2 + jnp.cos(x)) + y * 0.5,
]
EXTREMA = [
    lambda x, axis: x.max(axis, keepdims=True),
    lambda x, axis: x.min(axis, keepdims=True),
    lambda x, axis: x.max(axis, keepdims=True),
    lambda x, axis: -(-x).min(axis, keepdims=True),
    lambda x, axis: jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis),
    lambda x, axis: lax.slice_in_dim(lax.cummax(x, axis), x.shape[axis] - 1, x.shape[axis], axis=axis),
]


def in_a_scan(thunk, unknown):
    return lax.scan(lambda c, scale: (c, jnp.where(scale > 0, thunk(), 0)), 0, jnp.stack([unknown] * 2))[1][1]


def in_a_while(thunk, unknown):
    like = jax.eval_shape(thunk)
    start = 0, jnp.zeros(like.shape, like.dtype)
    return lax.while_loop(
        lambda c: c[0] < 2 * unknown, lambda c: (c[0] + 1, jnp.where(c[0] > 0, thunk(), c[1])), start
    )[1]


def in_a_branch(thunk, unknown):
    return lax.cond(unknown > 0, thunk, lambda: jnp.zeros_like(thunk()))


# Each runs a function of no arguments somewhere. `unknown` is an integer 1 that the compiler cannot see.
PLACES = [lambda thunk, _: thunk()] * 2 + [in_a_scan, in_a_scan, in_a_while, in_a_branch]


class Builder:
    """Each value is a function of the arguments, so that a step can also compute it again inside a body."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype, self.shape = self.pick(DTYPES), (self.pick(SIDES[3:]), self.pick(SIDES))
        self.has_specials, self.is_differentiated = self.rng.random() < 0.25, self.rng.random() < 0.25
        self.has_specials &= not self.is_differentiated
        self.arguments, self.steps, self.claims = [np.int32(1)], [], []
        self.source()

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def given(self, array):
        self.arguments.append(array)
        return operator.itemgetter(len(self.arguments) - 1)

    def floats(self, *shape, specials=(0.0, -0.0, np.nan)):
        x = self.rng.uniform(-1, 1, shape)
        if self.has_specials and self.rng.random() < 0.5:
            x.flat[self.rng.integers(0, x.size, 2)] = self.pick(specials)
        return self.given(x.astype(jnp.dtype(self.dtype)))

    def earlier(self):
        return len(self.steps) - 1 if self.rng.random() < 0.7 else int(self.rng.integers(len(self.steps)))

    def source(self):
        (n, m), k = self.shape, self.pick([2, 3, 8, 24, 70])
        kind = self.pick(["outer", "distance", "product", "array"])
        self.is_repeatable = len(self.steps) == 0 and (kind in ("outer", "array") or k <= 3)  # by the user, in a body
        if kind == "array":
            x = self.floats(n, m, specials=(0.0, -0.0, np.nan, np.inf, -np.inf))
            self.steps.append(lambda args, _: jnp.tanh(x(args)))
            return
        p, q = (self.floats(side, *[k] * (kind != "outer")) for side in (n, m))
        make = {
            "outer": lambda p, q: p[:, None] * q + q,
            "distance": lambda p, q: ((p[:, None] - q[None]) ** 2).sum(-1) / k,
            "product": lambda p, q: p @ q.T / k**0.5,
        }[kind]
        self.steps.append(lambda args, _: make(p(args), q(args)))

    def map(self):
        function, a, b = self.pick(MAPS), self.earlier(), self.earlier()
        row = self.floats(self.shape[1]) if self.rng.random() < 0.4 else None
        self.steps.append(lambda args, v: function(v[a], row(args) if row else v[b]))

    def normalise(self):
        a, axis = self.earlier(), self.pick([0, 1])
        function = self.pick(
            [
                lambda x: x - x.mean(axis, keepdims=True),
                lambda x: jax.nn.softmax(x, axis) * x.shape[axis] * 0.3,
                lambda x: x / jnp.sqrt(1 + (x * x).mean()),
                lambda x: jnp.cumsum(x, axis) / x.shape[axis],
                lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 5), (1, 1), "SAME") / 15,
                lambda x: jnp.roll(x, 1, axis) * 0.5 + x * 0.5,
            ]
        )
        self.steps.append(lambda _, v: function(v[a]))

    def layer(self):
        a, width = self.earlier(), self.pick([5, 40])
        down, up = self.floats(self.shape[1], width), self.floats(width, self.shape[1])
        self.steps.append(lambda args, v: jnp.tanh(v[a] @ down(args) / self.shape[1] ** 0.5) @ up(args) / width**0.5)

    def mask(self):
        """What the mask hides is not a number."""
        a, flags = self.earlier(), self.rng.random(self.shape) < 0.7
        mask, hidden = self.given(flags), self.pick([np.nan, np.inf, -np.inf])
        multiplies = self.dtype != "bfloat16" and self.rng.random() < 0.7
        noise = self.given(np.where(flags, 0.25, hidden).astype(jnp.dtype(self.dtype)))
        self.steps.append(
            lambda args, v: (
                (v[a] + noise(args)) * mask(args) if multiplies else jnp.where(mask(args), v[a] + noise(args), 0)
            )
        )

    def odd_type(self):
        a, dtype, (n, m) = self.earlier(), self.pick(ODD_TYPES), self.shape
        p, q = (self.given(self.rng.integers(0, 2, shape).astype(jnp.dtype(dtype))) for shape in ((n, 3), (3, m)))
        how, axis = self.pick(["max", "min", "any"]), self.pick([0, 1, None])

        def step(args, v):
            left, right = p(args), q(args)
            odd = (left.astype("int8") @ right.astype("int8")).astype(dtype) if dtype == "int4" else left @ right
            total = (
                (odd + 0).sum(axis, keepdims=True) / odd.size
                if dtype == "complex64"
                else getattr(odd, how)(axis, keepdims=True)
            )
            return v[a] * 0.5 + (odd.real.astype(v[a].dtype) + total.real.astype(v[a].dtype)) * 0.1

        self.steps.append(step)

    def iterate(self):
        """A loop that reads a large constant."""
        a, function, length = self.earlier(), self.pick(MAPS[:4]), self.pick([2, 3, 5])
        is_closed_over, again = self.rng.random() < 0.6, self.steps[a]

        def step(args, v):
            def body(row, _):
                return jnp.tanh(function(v[a] if is_closed_over else again(args, v), row).mean(0)), None

            return v[a] * 0.5 + lax.scan(body, v[a][0], length=length)[0]

        self.steps.append(step)

    def recur(self):
        """A scan over the rows, and one back over what it stacked."""
        a = self.earlier()

        def step(_, v):
            forward = lax.scan(lambda h, x: (h := jnp.tanh(0.5 * h * x + x), h), v[a][0], v[a])[1]
            return lax.scan(lambda h, x: (h := 0.5 * h + 0.5 * x, h), v[a][0], forward, reverse=True)[1]

        self.steps.append(step)

    def update(self):
        """A few rows change, as functions of what they and others held."""
        a, (n, _), how = self.earlier(), self.shape, self.pick(["add", "add", "set", "max", "slice"])
        count = self.pick([1, 4, n // 3])
        ids = self.given(np.stack([self.rng.choice(n, count, replace=how == "add") for _ in range(2)]).astype("int32"))
        table, is_looped = self.floats(*self.shape) if self.rng.random() < 0.6 else None, self.rng.random() < 0.5

        def step(args, v):
            def body(t, i):
                rows = 0.2 * t[i[::-1]] + 0.3 * v[a][i]
                if how == "slice":
                    return lax.dynamic_update_slice_in_dim(t, rows, i[0], 0), t[i[0]]
                return getattr(t.at[i], "add" if how == "max" and self.is_differentiated else how)(rows), t[i[0]]

            start = table(args) if table else v[a]
            new, old = lax.scan(body, start, ids(args)) if is_looped else body(start, ids(args)[0])
            return new * 0.9 + 0.1 * jnp.atleast_2d(old)[-1] if count == 4 else new

        self.steps.append(step)

    def extremum(self):
        """Every row has an element that equals its extremum, wherever each is computed."""
        a, axis, find = self.earlier(), self.pick([0, 1, 1]), self.pick(EXTREMA)
        first, second, waits = self.pick(PLACES), self.pick(PLACES), self.rng.random() < 0.4
        again = self.steps[a] if self.rng.random() < 0.2 and a == 0 and self.is_repeatable else None

        def claim(args, v):
            best = first(lambda: find(v[a], axis), args[0])
            best = jnp.where(jnp.nan_to_num(best).mean() < 1e4, best, 0) if waits else best
            is_found = second(lambda: (again(args, v) if again else v[a]) == best, args[0])
            return (is_found | (best != best)).any(axis).all()

        self.claims.append(claim)

    def gradient_of_an_extremum(self):
        """Whichever element is chosen, the gradient for a shift of all is 1."""
        a, axis, length = self.earlier(), self.pick([0, 1]), self.pick([0, 3])

        def claim(args, v):
            def total(shift):
                def best():
                    return (jnp.nan_to_num(v[a]) * 0.7 + jnp.expand_dims(shift, axis)).min(axis)

                return (
                    lax.fori_loop(0, length, lambda _, c: c + best(), shift * 0) / length if length else best()
                ).sum()

            return (abs(jax.grad(total)(jnp.nan_to_num(v[a]).take(0, axis)) - 1) < 0.1).all()

        self.claims.append(claim)


STEPS = ["map"] * 5 + ["extremum"] * 4 + ["normalise", "layer", "iterate", "update"] * 2
STEPS += ["source", "mask", "odd_type", "recur", "gradient_of_an_extremum"]


def build(seed):
    """A function and its arguments. It returns floats, and then flags that must all be true."""
    builder = Builder(seed)
    for step in builder.rng.choice(STEPS, builder.rng.integers(2, 8)):
        getattr(builder, step)()
    shown = builder.pick([lambda x: x, lambda x: x.mean(0), lambda x: x.mean(1), lambda x: (x * x).mean()])
    other, arguments = builder.earlier(), builder.arguments
    varied = [
        n
        for n, array in enumerate(arguments)
        if array.dtype == builder.dtype and np.isfinite(array.astype(float)).all()
    ]

    def values(args):
        made = []
        for step in builder.steps:
            made.append(step(args, made))
        return made

    def loss(some, args):
        last = values([some.get(n, arg) for n, arg in enumerate(args)])[-1]
        return jnp.sqrt(1 + (last.astype(jnp.promote_types(last.dtype, "float32")) ** 2).mean()) * last.size**0.5

    def function(*args):
        made = values(args)
        floats = [shown(made[-1]), made[other].mean(1)]
        if builder.is_differentiated:
            floats = list(jax.grad(loss)({n: args[n] for n in varied}, args).values())
        return floats, [claim(args, made) for claim in builder.claims]

    return function, arguments, builder.dtype
