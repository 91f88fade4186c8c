"""Twenty more programs, written plainly and first timed with no tuning for them.

`CASES[name](scale)` gives `(fn, args)`, as in `workloads.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, logsumexp

from benchmarks.fields import Draw

CASES = {}


def _case(build):
    CASES[build.__name__] = lambda scale=1.0: build(Draw(scale))
    return build


@_case
def image_similarity_grad(d):
    def loss(a, b):
        def mean(x):
            return lax.reduce_window(x, 0.0, lax.add, (1, 5, 5, 1), (1, 1, 1, 1), "VALID") / 25

        ma, mb = mean(a), mean(b)
        spread, joint = mean(a * a) - ma**2 + mean(b * b) - mb**2, mean(a * b) - ma * mb
        return ((2 * ma * mb + 1e-2) * (2 * joint + 1e-2) / ((ma**2 + mb**2 + 1e-2) * (spread + 1e-2))).mean()

    return jax.value_and_grad(loss), (d.uniform(d.n(16), 256, 256, 3), d.uniform(d.n(16), 256, 256, 3))


@_case
def bilateral_filter(d):
    def smooth(image):
        padded, (rows, columns) = jnp.pad(image, 2, "edge"), image.shape
        near = jnp.stack([padded[y : y + rows, x : x + columns] for y, x in np.ndindex(5, 5)])
        weight = jnp.exp(-((near - image) ** 2) * 20)
        return (weight * near).sum(0) / weight.sum(0)

    return smooth, (d.uniform(d.n(1200), 1200),)


@_case
def separable_block_grad(d):
    def loss(depthwise, expand, project, x):
        h = lax.conv_general_dilated(x, depthwise, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 48)
        h = (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-6)
        return ((x + jax.nn.gelu(h @ expand, approximate=False) @ project) ** 2).mean()

    args = d.normal(7, 7, 1, 48), d.normal(48, 192) / 7, d.normal(192, 48) / 14, d.normal(d.n(16), 56, 56, 48)
    return jax.grad(loss, (0, 1, 2)), args


@_case
def lstm_grad(d):
    def loss(weight, xs):
        def step(state, x):
            i, f, g, o = jnp.split(jnp.concatenate([state[0], x], 1) @ weight, 4, 1)
            cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
            return (hidden, cell), hidden

        start = jnp.zeros((xs.shape[1], 128), xs.dtype)
        return (lax.scan(step, (start, start), xs)[1] ** 2).mean()

    return jax.grad(loss), (d.normal(160, 512) / 12, d.normal(100, d.n(256), 32))


@_case
def distillation_loss_grad(d):
    def loss(student, teacher):
        target = jax.nn.log_softmax(teacher / 2)
        return (jnp.exp(target) * (target - jax.nn.log_softmax(student / 2))).sum(-1).mean()

    return jax.value_and_grad(loss), (d.normal(d.n(1500), 10_000), d.normal(d.n(1500), 10_000))


@_case
def expert_routing_grad(d):
    def loss(router, up, down, x):
        score, expert = lax.top_k(jax.nn.softmax(x @ router), 2)
        gate = (jax.nn.one_hot(expert, 8, dtype=x.dtype) * score[..., None]).sum(1)
        hidden = jax.nn.silu(jnp.einsum("td,edh->teh", x, up)) * gate[..., None]
        return (jnp.einsum("teh,ehd->td", hidden, down) ** 2).mean()

    return jax.grad(loss, (0, 1, 2)), (
        d.normal(64, 8),
        d.normal(8, 64, 128) / 8,
        d.normal(8, 128, 64),
        d.normal(d.n(16_000), 64),
    )


@_case
def nearest_neighbours(d):
    def search(queries, points):
        return lax.top_k(-abs(queries[:, None] - points[None]).sum(-1), 5)[0]

    return search, (d.normal(d.n(1000), 24), d.normal(10_000, 24))


@_case
def box_overlaps(d):
    def best(a, b):
        low, high = jnp.maximum(a[:, None, :2], b[:, :2]), jnp.minimum(a[:, None, 2:], b[:, 2:])
        common = jnp.clip(high - low, 0).prod(-1)
        area_a, area_b = ((x[:, 2:] - x[:, :2]).prod(-1) for x in (a, b))
        ratio = common / (area_a[:, None] + area_b - common)
        return ratio.max(1), ratio.max(0)

    def boxes(count):
        corner = d.uniform(count, 2)
        return jnp.concatenate([corner, corner + d.uniform(count, 2) / 4 + 0.01], 1)

    return best, (boxes(d.n(30_000)), boxes(500))


@_case
def poisson_regression_grad(d):
    def loss(effects, slope, group, x, count):
        rate = effects[group] + x @ slope
        return -(count * rate - jnp.exp(rate) - gammaln(count + 1)).mean()

    rows = d.n(3_000_000)
    args = d.normal(1000) / 9, d.normal(6) / 9, d.index(1000, rows), d.normal(rows, 6), jnp.floor(d.uniform(rows) * 9)
    return jax.value_and_grad(loss, (0, 1)), args


@_case
def topic_update(d):
    def update(topics, shares, document, word):
        joint = shares[document] * topics[word]
        joint /= joint.sum(1, keepdims=True)
        return jax.ops.segment_sum(joint, word, len(topics)), jax.ops.segment_sum(joint, document, len(shares))

    tokens = d.n(800_000)
    return update, (
        d.uniform(20_000, 50),
        d.uniform(5000, 50),
        jnp.sort(d.index(5000, tokens)),
        d.index(20_000, tokens),
    )


@_case
def ising_sweeps(d):
    def run(spins, seed):
        parity = jnp.add.outer(*map(jnp.arange, spins.shape)) % 2

        def half(spins, step):
            field = sum(jnp.roll(spins, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            chance = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), step), spins.shape)
            flips = (chance < jnp.exp(-0.8 * spins * field)) & (parity == step % 2)
            return jnp.where(flips, -spins, spins), spins.mean()

        return lax.scan(half, spins, jnp.arange(6))[1]

    return run, (jnp.sign(d.normal(d.n(1500), 1500)), jnp.int32(0))


@_case
def asian_option_paths(d):
    def price(volatility, noise):
        paths = 100 * jnp.exp(jnp.cumsum(volatility * noise / 16 - volatility**2 / 512, 1))
        return jnp.maximum(paths.mean(1) - 100, 0).mean()

    return jax.value_and_grad(price), (jnp.float32(0.2), d.normal(d.n(50_000), 256))


@_case
def ray_spheres(d):
    def shade(rays, centres, radii, colours):
        along = rays @ centres.T
        gap = radii**2 - (centres**2).sum(1) + along**2
        distance = jnp.where(gap > 0, along - jnp.sqrt(abs(gap)), 1e3)
        return jax.nn.softmax(-4 * distance) @ colours

    rays = d.normal(d.n(100_000), 3)
    rays /= jnp.linalg.norm(rays, axis=1, keepdims=True)
    return shade, (rays, d.normal(200, 3) * 3, d.uniform(200), d.uniform(200, 3))


@_case
def structure_factor(d):
    def intensity(waves, atoms, form):
        phase = waves @ atoms.T
        return (form * jnp.cos(phase)).sum(1) ** 2 + (form * jnp.sin(phase)).sum(1) ** 2

    return intensity, (d.normal(d.n(6000), 3), d.normal(4000, 3), d.uniform(4000))


@_case
def angular_terms_grad(d):
    def energy(position, neighbours):
        bond = position[neighbours] - position[:, None] + 0.01
        length = jnp.linalg.norm(bond, axis=-1)
        cosine = jnp.einsum("ajx,akx->ajk", bond, bond) / (length[:, :, None] * length[:, None])
        return ((cosine + 1 / 3) ** 2 * jnp.exp(-length[:, :, None] - length[:, None])).sum()

    atoms = d.n(20_000)
    return jax.value_and_grad(energy), (d.normal(atoms, 3), d.index(atoms, atoms, 24))


@_case
def element_forces(d):
    def energy(nodes, cells, inverse):
        corners = nodes[cells]
        stretch = jnp.einsum("cki,ckj->cij", corners[:, 1:] - corners[:, :1], inverse)
        strain = (jnp.einsum("cki,ckj->cij", stretch, stretch) - jnp.eye(3, dtype=nodes.dtype)) / 2
        return ((strain**2).sum((1, 2)) + jnp.trace(strain, axis1=1, axis2=2) ** 2).sum()

    cells = d.n(500_000)
    return jax.grad(energy), (d.normal(d.n(100_000), 3), d.index(d.n(100_000), cells, 4), d.normal(cells, 3, 3))


@_case
def shortest_paths(d):
    def square(_, lengths):
        return (lengths[:, :, None] + lengths[None]).min(1)

    return (lambda lengths: lax.fori_loop(0, 3, square, lengths)), (d.uniform(d.n(400), d.n(400)),)


@_case
def shallow_water(d):
    def step(state, _):
        height, *speeds = state
        speeds = [v - 0.1 * jnp.gradient(height, axis=axis) - 0.01 * v * abs(v) for axis, v in enumerate(speeds)]
        height -= 0.1 * sum(jnp.gradient(height * v, axis=axis) for axis, v in enumerate(speeds))
        return (height, *speeds), height.max()

    return (lambda *state: lax.scan(step, state, length=8)), tuple(d.uniform(d.n(1200), 1200) for _ in range(3))


@_case
def bit_fingerprints(d):
    def most_similar(a, b):
        common, either = (lax.population_count(f(a[:, None], b)).sum(-1) for f in (jnp.bitwise_and, jnp.bitwise_or))
        return (common / either).max(1)

    return most_similar, (d.index(2**31, d.n(1000), 32), d.index(2**31, 4000, 32))


@_case
def survival_loss_grad(d):
    def loss(weight, x, time):
        risk = jnp.tanh(x @ weight).sum(1)
        return (logsumexp(jnp.where(time[None] >= time[:, None], risk[None], -jnp.inf), 1) - risk).mean()

    return jax.value_and_grad(loss), (d.normal(30, 16) / 9, d.normal(d.n(6000), 30), d.uniform(d.n(6000)))
