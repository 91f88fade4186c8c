"""Images, geometry and rendering."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.draw import cases


def chamfer_grad(d):
    def loss(a, b):
        squared = ((a[:, None] - b[None]) ** 2).sum(-1)
        return squared.min(0).mean() + squared.min(1).mean()

    return jax.value_and_grad(loss), (d.normal(d.n(5000), 3), d.normal(d.n(4000), 3))


def bilinear_warp_grad(d):
    def loss(image, where, target):
        warped = jax.scipy.ndimage.map_coordinates(image, list(where), 1, mode="nearest")
        return ((warped - target) ** 2).mean()

    rows = d.n(1200)
    return jax.grad(loss, (0, 1)), (d.normal(512, 512), d.uniform(2, rows, 1200) * 511, d.normal(rows, 1200))


def volume_rendering_grad(d):
    def loss(density, colour, target):
        depth = jax.nn.softplus(density) / 32
        weight = jnp.exp(depth - jnp.cumsum(depth, 1)) * (1 - jnp.exp(-depth))
        return (((weight[..., None] * jax.nn.sigmoid(colour)).sum(1) - target) ** 2).mean()

    rays = d.n(40_000)
    return jax.grad(loss, (0, 1)), (d.normal(rays, 96), d.normal(rays, 96, 3), d.uniform(rays, 3))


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


def image_similarity_grad(d):
    def loss(a, b):
        def mean(x):
            return lax.reduce_window(x, 0.0, lax.add, (1, 5, 5, 1), (1, 1, 1, 1), "VALID") / 25

        ma, mb = mean(a), mean(b)
        spread, joint = mean(a * a) - ma**2 + mean(b * b) - mb**2, mean(a * b) - ma * mb
        return ((2 * ma * mb + 1e-2) * (2 * joint + 1e-2) / ((ma**2 + mb**2 + 1e-2) * (spread + 1e-2))).mean()

    return jax.value_and_grad(loss), (d.uniform(d.n(16), 256, 256, 3), d.uniform(d.n(16), 256, 256, 3))


def bilateral_filter(d):
    def smooth(image):
        padded, (rows, columns) = jnp.pad(image, 2, "edge"), image.shape
        near = jnp.stack([padded[y : y + rows, x : x + columns] for y, x in np.ndindex(5, 5)])
        weight = jnp.exp(-((near - image) ** 2) * 20)
        return (weight * near).sum(0) / weight.sum(0)

    return smooth, (d.uniform(d.n(1200), 1200),)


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


def ray_spheres(d):
    def shade(rays, centres, radii, colours):
        along = rays @ centres.T
        gap = radii**2 - (centres**2).sum(1) + along**2
        distance = jnp.where(gap > 0, along - jnp.sqrt(abs(gap)), 1e3)
        return jax.nn.softmax(-4 * distance) @ colours

    rays = d.normal(d.n(100_000), 3)
    rays /= jnp.linalg.norm(rays, axis=1, keepdims=True)
    return shade, (rays, d.normal(200, 3) * 3, d.uniform(200), d.uniform(200, 3))


CASES = cases(
    chamfer_grad,
    bilinear_warp_grad,
    volume_rendering_grad,
    gaussian_splats_grad,
    image_similarity_grad,
    bilateral_filter,
    box_overlaps,
    ray_spheres,
)
