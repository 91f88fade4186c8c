"""Fluids, particles, solids and molecules."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.draw import cases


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


def particle_deposit(d):
    def deposit(position, charge):
        cell, grid = jnp.floor(position).astype(jnp.int32), jnp.zeros((256, 256), charge.dtype)
        for corner in np.ndindex(2, 2):
            share = (1 - jnp.abs(position - cell - jnp.array(corner))).prod(-1)
            grid = grid.at[cell[:, 0] + corner[0], cell[:, 1] + corner[1]].add(share * charge)
        return grid

    return deposit, (d.uniform(d.n(3_000_000), 2) * 255, d.uniform(d.n(3_000_000)))


def nonuniform_fourier(d):
    def transform(time, signal, frequency):
        return jnp.abs((signal * jnp.exp(-2j * jnp.pi * frequency[:, None] * time)).sum(1)) ** 2

    return transform, (d.uniform(5000), d.normal(5000), d.uniform(d.n(2500)) * 20)


def mesh_springs_grad(d):
    def energy(vertices, edges, rest):
        return ((jnp.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]] + 1e-3, axis=1) - rest) ** 2).sum()

    vertices, edges = d.n(100_000), d.n(2_000_000)
    return jax.value_and_grad(energy), (d.normal(vertices, 3), d.index(vertices, edges, 2), d.uniform(edges))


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


def structure_factor(d):
    def intensity(waves, atoms, form):
        phase = waves @ atoms.T
        return (form * jnp.cos(phase)).sum(1) ** 2 + (form * jnp.sin(phase)).sum(1) ** 2

    return intensity, (d.normal(d.n(6000), 3), d.normal(4000, 3), d.uniform(4000))


def angular_terms_grad(d):
    def energy(position, neighbours):
        bond = position[neighbours] - position[:, None] + 0.01
        length = jnp.linalg.norm(bond, axis=-1)
        cosine = jnp.einsum("ajx,akx->ajk", bond, bond) / (length[:, :, None] * length[:, None])
        return ((cosine + 1 / 3) ** 2 * jnp.exp(-length[:, :, None] - length[:, None])).sum()

    atoms = d.n(20_000)
    return jax.value_and_grad(energy), (d.normal(atoms, 3), d.index(atoms, atoms, 24))


def element_forces(d):
    def energy(nodes, cells, inverse):
        corners = nodes[cells]
        stretch = jnp.einsum("cki,ckj->cij", corners[:, 1:] - corners[:, :1], inverse)
        strain = (jnp.einsum("cki,ckj->cij", stretch, stretch) - jnp.eye(3, dtype=nodes.dtype)) / 2
        return ((strain**2).sum((1, 2)) + jnp.trace(strain, axis1=1, axis2=2) ** 2).sum()

    cells = d.n(500_000)
    return jax.grad(energy), (d.normal(d.n(100_000), 3), d.index(d.n(100_000), cells, 4), d.normal(cells, 3, 3))


def shallow_water(d):
    def step(state, _):
        height, *speeds = state
        speeds = [v - 0.1 * jnp.gradient(height, axis=axis) - 0.01 * v * abs(v) for axis, v in enumerate(speeds)]
        height -= 0.1 * sum(jnp.gradient(height * v, axis=axis) for axis, v in enumerate(speeds))
        return (height, *speeds), height.max()

    return (lambda *state: lax.scan(step, state, length=8)), tuple(d.uniform(d.n(1200), 1200) for _ in range(3))


CASES = cases(
    lattice_boltzmann,
    reaction_diffusion,
    particle_deposit,
    nonuniform_fourier,
    mesh_springs_grad,
    ising_sweeps,
    structure_factor,
    angular_terms_grad,
    element_forces,
    shallow_water,
)
