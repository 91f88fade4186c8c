"""Twenty programs from other fields, written plainly. They check that the mechanisms are general.

`CASES[name](scale)` gives `(fn, args)`, as in `workloads.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

CASES = {}


class Draw:
    def __init__(self, scale):
        self.rng, self.scale = np.random.default_rng(0), scale

    def n(self, full):
        return max(8, int(full * self.scale))

    def normal(self, *shape):
        return jnp.asarray(self.rng.standard_normal(shape, dtype=np.float32))

    def uniform(self, *shape):
        return jnp.asarray(self.rng.random(shape, dtype=np.float32))

    def index(self, bound, *shape):
        return jnp.asarray(self.rng.integers(0, bound, shape, dtype=np.int32))


def _case(build):
    CASES[build.__name__] = lambda scale=1.0: build(Draw(scale))
    return build


@_case
def option_greeks(d):
    def price(spot, strike, volatility, years):
        spread = volatility * jnp.sqrt(years)
        d1 = (jnp.log(spot / strike) + 0.03 * years) / spread + spread / 2
        normal = jax.scipy.stats.norm.cdf
        return (spot * normal(d1) - strike * jnp.exp(-0.03 * years) * normal(d1 - spread)).sum()

    return jax.value_and_grad(price, (0, 2)), tuple(d.uniform(d.n(5_000_000)) + 0.5 for _ in range(4))


@_case
def kmeans_step(d):
    def step(points, centres):
        nearest = ((points[:, None] - centres[None]) ** 2).sum(-1).argmin(1)
        counts = jnp.bincount(nearest, length=len(centres))
        return jax.ops.segment_sum(points, nearest, len(centres)) / jnp.maximum(counts, 1)[:, None]

    return step, (jnp.round(d.normal(d.n(200_000), 12) * 8), jnp.round(d.normal(100, 12) * 8))


@_case
def mixture_likelihood_grad(d):
    def loss(means, log_scales, x):
        z = (x[:, None] - means) * jnp.exp(-log_scales)
        return -logsumexp((-0.5 * z**2 - log_scales).sum(-1), 1).mean()

    return jax.value_and_grad(loss, (0, 1)), (d.normal(40, 10), d.normal(40, 10) / 9, d.normal(d.n(100_000), 10))


@_case
def chamfer_grad(d):
    def loss(a, b):
        squared = ((a[:, None] - b[None]) ** 2).sum(-1)
        return squared.min(0).mean() + squared.min(1).mean()

    return jax.value_and_grad(loss), (d.normal(d.n(5000), 3), d.normal(d.n(4000), 3))


@_case
def tsne_gradient(d):
    def loss(y, affinity):
        weight = 1 / (1 + ((y[:, None] - y[None]) ** 2).sum(-1))
        return -(affinity * jnp.log(weight / weight.sum())).sum()

    return jax.grad(loss), (d.normal(d.n(3500), 2), d.uniform(d.n(3500), d.n(3500)))


@_case
def lattice_boltzmann(d):
    directions = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
    weights = (np.array([1, 4, 1, 4, 16, 4, 1, 4, 1]) / 36).astype(np.float32)

    def step(f, _):
        density = f.sum(-1, keepdims=True)
        velocity = f @ directions.astype(f.dtype) / density
        along = velocity @ directions.T.astype(f.dtype)
        balance = (
            weights.astype(f.dtype)
            * density
            * (1 + 3 * along + 4.5 * along**2 - 1.5 * (velocity**2).sum(-1, keepdims=True))
        )
        f = f + (balance - f) * 0.8
        return jnp.stack([jnp.roll(f[..., k], tuple(c), (0, 1)) for k, c in enumerate(directions)], -1), None

    return (lambda f: lax.scan(step, f, length=4)[0]), (d.uniform(d.n(700), 700, 9) + 1,)


@_case
def reaction_diffusion(d):
    def laplacian(a):
        padded = jnp.pad(a, 1)
        return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * a

    def step(_, state):
        u, v = state
        return u + 0.16 * laplacian(u) - u * v * v + 0.035 * (1 - u), v + 0.08 * laplacian(v) + u * v * v - 0.1 * v

    return (lambda u, v: lax.fori_loop(0, 10, step, (u, v))), (
        d.uniform(d.n(1500), 1500),
        d.uniform(d.n(1500), 1500) / 3,
    )


@_case
def particle_deposit(d):
    def deposit(position, charge):
        cell, grid = jnp.floor(position).astype(jnp.int32), jnp.zeros((256, 256), charge.dtype)
        for corner in np.ndindex(2, 2):
            share = (1 - jnp.abs(position - cell - jnp.array(corner))).prod(-1)
            grid = grid.at[cell[:, 0] + corner[0], cell[:, 1] + corner[1]].add(share * charge)
        return grid

    return deposit, (d.uniform(d.n(3_000_000), 2) * 255, d.uniform(d.n(3_000_000)))


@_case
def bilinear_warp_grad(d):
    def loss(image, where, target):
        warped = jax.scipy.ndimage.map_coordinates(image, list(where), 1, mode="nearest")
        return ((warped - target) ** 2).mean()

    rows = d.n(1200)
    return jax.grad(loss, (0, 1)), (d.normal(512, 512), d.uniform(2, rows, 1200) * 511, d.normal(rows, 1200))


@_case
def volume_rendering_grad(d):
    def loss(density, colour, target):
        depth = jax.nn.softplus(density) / 32
        weight = jnp.exp(depth - jnp.cumsum(depth, 1)) * (1 - jnp.exp(-depth))
        return (((weight[..., None] * jax.nn.sigmoid(colour)).sum(1) - target) ** 2).mean()

    rays = d.n(40_000)
    return jax.grad(loss, (0, 1)), (d.normal(rays, 96), d.normal(rays, 96, 3), d.uniform(rays, 3))


@_case
def gaussian_splats_grad(d):
    def loss(centre, width, colour, pixels, target):
        weight = jnp.exp(-(((pixels[:, None] - centre) / width) ** 2).sum(-1))
        return ((weight @ colour - target) ** 2).mean()

    pixels = d.n(30_000)
    return jax.grad(loss, (0, 1, 2)), (
        d.uniform(600, 2),
        d.uniform(600, 2) / 9 + 0.02,
        d.uniform(600, 3),
        d.uniform(pixels, 2),
        d.uniform(pixels, 3),
    )


@_case
def hmm_forward(d):
    def likelihood(transition, emissions):
        def step(alpha, emission):
            return logsumexp(alpha[:, :, None] + transition, 1) + emission, None

        return logsumexp(lax.scan(step, emissions[0], emissions[1:])[0], 1)

    return likelihood, (jax.nn.log_softmax(d.normal(96, 96)), d.normal(30, d.n(256), 96))


@_case
def matrix_factorisation_grad(d):
    def loss(users, items, user, item, rating):
        return (((users[user] * items[item]).sum(-1) - rating) ** 2).mean()

    ratings = d.n(1_000_000)
    return jax.grad(loss, (0, 1)), (
        d.normal(40_000, 32),
        d.normal(8000, 32),
        d.index(40_000, ratings),
        d.index(8000, ratings),
        d.normal(ratings),
    )


@_case
def pagerank(d):
    def ranks(source, target, rank):
        degree = jnp.maximum(jax.ops.segment_sum(jnp.ones(len(source), rank.dtype), source, len(rank)), 1)
        return lax.fori_loop(
            0, 5, lambda _, r: 0.15 + 0.85 * jax.ops.segment_sum((r / degree)[source], target, len(r)), rank
        )

    nodes, edges = d.n(200_000), d.n(4_000_000)
    return ranks, (d.index(nodes, edges), d.index(nodes, edges), d.uniform(nodes))


@_case
def contrastive_loss_grad(d):
    def loss(a, b):
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        logits = 10 * a @ b.T
        return (logsumexp(logits, 0) + logsumexp(logits, 1) - 20 * (a * b).sum(1)).mean()

    return jax.value_and_grad(loss, (0, 1)), (d.normal(d.n(6000), 64), d.normal(d.n(6000), 64))


@_case
def ranking_loss_grad(d):
    def loss(score, label):
        is_better = label[:, :, None] > label[:, None]
        return jnp.where(is_better, jax.nn.softplus(score[:, None] - score[:, :, None]), 0).sum()

    return jax.grad(loss), (d.normal(d.n(400), 200), d.index(5, d.n(400), 200))


@_case
def nonuniform_fourier(d):
    def transform(time, signal, frequency):
        return jnp.abs((signal * jnp.exp(-2j * jnp.pi * frequency[:, None] * time)).sum(1)) ** 2

    return transform, (d.uniform(5000), d.normal(5000), d.uniform(d.n(2500)) * 20)


@_case
def mesh_springs_grad(d):
    def energy(vertices, edges, rest):
        return ((jnp.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]] + 1e-3, axis=1) - rest) ** 2).sum()

    vertices, edges = d.n(100_000), d.n(2_000_000)
    return jax.value_and_grad(energy), (d.normal(vertices, 3), d.index(vertices, edges, 2), d.uniform(edges))


@_case
def focal_loss_grad(d):
    def loss(logits, labels):
        log_p = jax.nn.log_softmax(logits)
        return -(jax.nn.one_hot(labels, 21) * (1 - jnp.exp(log_p)) ** 2 * log_p).sum(-1).mean()

    return jax.value_and_grad(loss), (d.normal(d.n(12), 256, 256, 21), d.index(21, d.n(12), 256, 256))


@_case
def linear_recurrence_grad(d):
    def loss(decay, inputs, readout):
        def step(state, x):
            state = jax.nn.sigmoid(decay * x[..., None]) * state + x[..., None]
            return state, (state * readout).sum(-1)

        return (lax.scan(step, jnp.zeros((*inputs.shape[1:], 16), inputs.dtype), inputs)[1] ** 2).mean()

    return jax.grad(loss, (0, 2)), (d.normal(128, 16), d.normal(256, d.n(16), 128), d.normal(128, 16))
