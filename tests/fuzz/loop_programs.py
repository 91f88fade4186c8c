"""Random nests of loops and branches on small whole numbers, so that every order of summing gives the same result."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax

EXTENTS = [1, 2, 3, 5, 7, 16, 19, 40]


def tamed(x):
    if x.dtype.kind == "c":
        return lax.complex(tamed(x.real), tamed(x.imag))
    return x - 11 * (x // 11) - 5 if x.dtype.kind == "i" else x - 8 * jnp.floor(x / 8) - 4


class Builder:
    """Each value is a matrix, a vector or a scalar over the same two extents."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.sides = tuple(int(n) for n in rng.choice(EXTENTS + [150] * (seed % 3 == 0), 2))
        self.dtype = rng.choice(["float32", "float32", "int32", "complex64"])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self):
        return self.pick([self.sides, self.sides, self.sides[:1], self.sides[1:], ()])

    def fitted(self, x, dims):
        if x.shape == dims:
            return x
        if x.ndim == 2 and dims in (x.shape[:1], x.shape[1:]):
            axis = int(dims != x.shape[1:])
            return tamed(x.sum(axis)) if self.rng.random() < 0.5 else x.real.max(axis).astype(x.dtype)
        if len(dims) == 2 and x.ndim == 1:
            return jnp.broadcast_to(x if x.shape == dims[1:] else x[:, None], dims)
        return jnp.broadcast_to(x.ravel()[-1] if self.rng.random() < 0.5 else tamed(x.sum()), dims)

    def value(self, pool, dims=None):
        dims = self.shape() if dims is None else dims
        alike = [x for x in pool if x.shape == dims]
        return self.fitted(self.pick(alike[-3:] if alike and self.rng.random() < 0.7 else pool), dims)

    def index(self, pool, dims=()):
        return self.value(pool, dims).real.astype(np.int32) + self.pick([0, 3])

    def operation(self, pool):
        x, (rows, columns) = self.value(pool, self.sides), self.sides
        y, z = (self.value(pool, dims) for dims in [self.shape()] * 2)
        axis, shift = self.pick([0, 1]), self.pick([1, -2])
        line, position = self.value(pool, (self.sides[1 - axis],)), self.index(pool)
        key = jax.random.fold_in(jax.random.key(0), abs(position))
        return self.pick(
            [
                lambda: tamed(y * z + y),
                lambda: y - z,
                lambda: y.at[...].set(z).at[...].add(y),
                lambda: jnp.where(y.real > z.real, y, -z),
                lambda: tamed(x + jnp.roll(x, shift, axis)),
                lambda: jnp.flip(x, axis),
                lambda: x.T.reshape(x.shape),
                lambda: tamed(x @ self.value(pool, (columns,))),
                lambda: tamed(x @ (x.T @ self.value(pool, self.sides) * 0 + x.T @ x)),
                lambda: lax.dynamic_index_in_dim(x, position, axis, False),
                lambda: lax.dynamic_update_index_in_dim(x, line, position, axis),
                lambda: x.at[position].add(x[position - 1]),
                lambda: x.at[position, position + 1].set(x[position + 1, position]),
                lambda: x.at[1:-1, 1:].set(x[2:, :-1] - x[1:-1, 1:]),
                lambda: x.at[:, :-1].set(x[:, :-1] + self.value(pool, self.sides)[:, 1:]),
                lambda: tamed(x.at[self.index(pool, (rows,))].add(self.value(pool, self.sides))),
                lambda: x[self.index(pool, (rows,))],
                lambda: self.updated(x, pool),
                lambda: self.gathered_back(x, position),
                lambda: (jnp.arange(rows) * shift).at[position].add(position).astype(x.dtype),
                lambda: jnp.take_along_axis(x, jnp.argsort(x.real, axis), axis),
                lambda: x.real.argmax(axis).astype(x.dtype),
                lambda: tamed(jnp.cumsum(x.real, axis)).astype(x.dtype),
                lambda: jnp.stack([y, z, y - z])[position % 3],
                lambda: (jax.random.bits(jax.random.split(key)[axis], y.shape) % 5).astype(x.dtype),
            ]
        )()

    def updated(self, x, pool):
        """In part, or on a condition."""
        if x.ndim < 2:
            return x
        i, other = self.index(pool), self.value(pool, self.sides)
        holds, places = self.index(pool) > 0, lax.broadcasted_iota(np.int32, x.shape, self.pick([0, 1]))
        return self.pick(
            [
                lambda: jnp.where(holds, other, x),
                lambda: jnp.where(holds, x, tamed(x + other)).at[i].set(1),
                lambda: jnp.where(holds, (once := x.at[i].set(other[0])).at[:, i].set(once[:, 0]), x),
                lambda: jnp.where(holds, x.at[i, i].set(2, mode="clip"), lax.dynamic_update_slice(x, x[:2], (i, i))),
                lambda: jnp.where(self.pick([jnp.equal, jnp.less, jnp.greater])(places, i), tamed(x + other), x),
                lambda: x.at[1:-1, 1:-1].set(x[2:, :-2]),
            ]
        )()

    def gathered_back(self, x, position):
        if x.dtype.kind != "f":
            return x
        return jax.vjp(lambda y: (y, y[position], y[:, -position]), x)[1]((x, x[0], x[:, -1]))[0]

    def following(self, carry, pool, depth):
        """Each is new, or the same as before, or another carry."""
        pool = self.block([*pool, *carry], depth)
        choices = ([self.value(pool, x.shape)] * 4 + [x, self.value(carry, x.shape)] for x in carry)
        return [self.updated(x, pool) if self.rng.random() < 0.3 else x for x in map(self.pick, choices)], pool

    def scan(self, pool, carry, depth):
        x, reverse, has_xs = self.value(pool, self.sides), self.rng.random() < 0.3, self.sides[0] < 20

        def step(state, row):
            count, carry = state
            carry, inner = self.following(carry, [*pool, count.astype(x.dtype), *[row] * has_xs], depth)
            return (count + 1, carry), self.value(inner, self.sides[1:])

        length = None if has_xs else self.pick([0, 1, 2, 5])
        (_, carry), ys = lax.scan(step, (0, carry), x if has_xs else None, length, reverse)
        return [*carry, ys if has_xs else ys.sum(0)]

    def repeat(self, pool, carry, depth):
        limit = self.index(pool)

        def step(state):
            return state[0] + 1, self.following(state[1], pool, depth)[0]

        return lax.while_loop(
            lambda s: (s[0] < limit % 4) | (s[1][0].real.sum() > 9 * s[0] + 3) & (s[0] < 5), step, (0, carry)
        )[1]

    def branch(self, pool, carry, depth):
        arms = [lambda carry, _=n: self.following(carry, pool, depth)[0] for n in range(self.pick([2, 2, 3]))]
        return lax.switch(self.index(pool) % 3, arms, carry)

    def control(self, pool, depth, kinds):
        carry = [
            tamed(self.value(pool)) if self.rng.random() < 0.2 else self.value(pool)
            for _ in range(self.pick([1, 2, 4]))
        ]
        return self.pick(kinds)(pool, carry, depth - 1)

    def block(self, pool, depth):
        pool = list(pool)
        for _ in range(self.rng.integers(1, 5)):
            if depth and self.rng.random() < 0.3:
                pool += self.control(pool, depth, [self.scan, self.repeat, self.branch])
            else:
                pool.append(
                    tamed(x)
                    if (x := self.operation(pool)).size and self.rng.random() < 0.9
                    else x.real.clip(-5, 5).astype(x.dtype)
                )
        return pool


def program(seed):
    """A function, its arguments, and which of them to donate."""
    builder = Builder(seed)
    batch = builder.pick([(), (), (3,), (37,), (200,)]) if np.prod(builder.sides) < 300 else ()
    args = [
        builder.rng.integers(-4, 5, (*batch, *dims, 2)) @ [1, 1j]
        for dims in (builder.sides, builder.shape(), builder.sides)
    ]
    args = [(x if builder.dtype == "complex64" else x.real).astype(builder.dtype) for x in args]

    def function(*args):
        fresh = Builder(seed)
        results = fresh.control(list(args), 3, [fresh.scan, fresh.repeat])
        return [*results, *fresh.block([*args, *results], 2)[-1:]]

    closed = jax.make_jaxpr(jax.vmap(function) if batch else function)(*args)
    return jax.extend.core.jaxpr_as_fun(closed), args, builder.pick([(), (0,), (0, 1, 2)])
