"""Looks for losses to `jax.jit` in everyday operations at random shapes: `python -m benchmarks.shapes --count 300`.

An operation's arguments are named by their dimensions. Those whose names start with `i_` are indices below `n`.
"""

import inspect
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax, nn

import jaxgk
from benchmarks.sweep import LEAST, gradient, ratio_of
from jaxgk.report.timing import of_call


def _convolve(image, weights, stride=1):
    return lax.conv_general_dilated(image, weights, (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def _standard(x, axis):
    return (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)


def _recurrence(tab, bb):
    return lax.scan(lambda h, x: (h := jnp.tanh(h @ bb / len(bb) + x), h), tab[0], tab)[1]


OPERATIONS = {
    "product": lambda ab, bc: ab @ bc,
    "dense": lambda ab, bc, c: nn.relu(ab @ bc + c),
    "dense_transposed": lambda ab, cb: jnp.tanh(ab @ cb.T),
    "gram": lambda ab, ac: ab.T @ ac,
    "batched_product": lambda abc, acd: abc @ acd,
    "attention": lambda abd, acd, ace: nn.softmax(abd @ acd.mT) @ ace,
    "convolution": lambda ahhc, cd: nn.relu(_convolve(ahhc, jnp.broadcast_to(cd, (3, 3, *cd.shape)))),
    "strided_convolution": lambda ahhc, cd: _convolve(ahhc, jnp.broadcast_to(cd, (2, 2, *cd.shape)), 2),
    "pool": lambda ahhc: lax.reduce_window(ahhc, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME"),
    "sum_first": lambda abc: abc.sum(0),
    "sum_middle": lambda abc: abc.sum(1),
    "sum_outer": lambda abc: (abc**2).sum((0, 2)),
    "max_last": lambda ab: ab.max(1),
    "argmax_first": lambda ab: ab.argmax(0),
    "argmin_last": lambda ab: ab.argmin(1),
    "softmax_first": lambda ab: nn.softmax(ab, 0),
    "softmax_last": lambda ab: nn.softmax(ab),
    "norm_middle": lambda abc: _standard(abc, 1),
    "norm_last": lambda ab, b: _standard(ab, 1) * b,
    "cumsum_first": lambda ab: ab.cumsum(0),
    "cumsum_last": lambda ab: ab.cumsum(1),
    "broadcast": lambda abc, b, ac: abc * b[:, None] + ac[:, None],
    "activation": lambda ab: nn.gelu(ab) + nn.softplus(ab),
    "transpose": lambda ab, ba: ab.T + ba,
    "permute": lambda abc: abc.transpose(2, 0, 1) * 2,
    "swap": lambda abc: jnp.exp(abc.transpose(1, 0, 2)),
    "join_last": lambda ab, ac: jnp.concatenate([ab, ac * 2], 1),
    "stack_last": lambda ab: jnp.stack([jnp.sin(ab), jnp.cos(ab)], -1),
    "roll": lambda ab: jnp.roll(ab, 1, 0) + jnp.roll(ab, 1, 1),
    "difference": lambda ab: jnp.diff(jnp.pad(ab, 1), axis=1)[::2],
    "flip": lambda ab: ab[::-1, ::-1] * ab,
    "lookup": lambda nb, i_a: nb[i_a],
    "lookup_columns": lambda bn, i_a: bn[:, i_a],
    "take_along": lambda an, i_ab: jnp.take_along_axis(an, i_ab, 1),
    "segment_sum": lambda ab, i_a, n: jax.ops.segment_sum(ab, i_a, len(n)),
    "segment_max": lambda ab, i_a, n: jax.ops.segment_max(ab, i_a, len(n)),
    "assign": lambda nb, i_a, b: nb.at[i_a].set(b),
    "one_hot": lambda nb, i_a: nn.one_hot(i_a, len(nb), dtype=nb.dtype) @ nb,
    "distances": lambda ac, bc: jnp.sqrt(((ac[:, None] - bc) ** 2).sum(-1) + 1),
    "masked_mean": lambda ab: jnp.where(ab > 0, ab, 0).sum(1) / (1 + (ab > 0).sum(1)),
    "noise": lambda ab: ab + jax.random.normal(jax.random.key(0), ab.shape, ab.dtype),
    "recurrence": _recurrence,
}


def draw(seed, dtype):
    """A description, a function and its arguments. Every third program is a gradient."""
    rng, name = np.random.default_rng(seed), list(OPERATIONS)[seed % len(OPERATIONS)]
    parameters = inspect.signature(OPERATIONS[name]).parameters
    letters = sorted({letter for parameter in parameters for letter in parameter.removeprefix("i_")})
    while True:
        lengths = np.exp2(rng.uniform(0, 16 if len(letters) < 3 else 12, len(letters)))
        lengths = np.where(rng.random(len(letters)) < 0.5, np.exp2(np.log2(lengths).round()), lengths)
        sizes = dict(zip(letters, lengths.astype(int).tolist(), strict=True))
        shapes = [[sizes[letter] for letter in parameter.removeprefix("i_")] for parameter in parameters]
        if 2**12 < max(map(math.prod, shapes)) < 2**23 and math.prod(sizes.values()) * sizes.get("h", 1) < 2**27:
            break
    args = [
        jnp.asarray(rng.integers(0, sizes["n"], shape, np.int32))
        if parameter.startswith("i_")
        else jnp.asarray(rng.standard_normal(shape, np.float32), dtype)
        for parameter, shape in zip(parameters, shapes, strict=True)
    ]
    is_gradient = rng.random() < 1 / 3 and "arg" not in name and name != "assign"
    function = gradient(OPERATIONS[name]) if is_gradient else OPERATIONS[name]
    return f"{'gradient of ' * is_gradient}{name} {sizes}", function, args


def main(_):
    chosen, speeds = flags.FLAGS, []
    for seed in range(chosen.first, chosen.first + chosen.count):
        description, function, args = draw(seed, chosen.dtype)
        speeds.append(ratio_of([of_call(w(function), *args) for w in (jax.jit, jaxgk.optimize)]))
        if speeds[-1] < LEAST:
            print(f"{speeds[-1]:.2f} seed {seed}: {description}", flush=True)
        jax.clear_caches()
    losses = sum(speed < LEAST for speed in speeds)
    print(f"Geometric mean {statistics.geometric_mean(speeds):.2f}, slowest {min(speeds):.2f}, {losses} below {LEAST}")


if __name__ == "__main__":
    flags.DEFINE_integer("first", 0, "The first seed.")
    flags.DEFINE_integer("count", 300, "How many programs to draw.")
    flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "Of the arguments.")
    app.run(main)
