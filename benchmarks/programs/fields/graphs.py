"""Ranks, paths and sets."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs.draw import cases


def pagerank(d):
    def ranks(source, target, rank):
        degree = jnp.maximum(jax.ops.segment_sum(jnp.ones(len(source), rank.dtype), source, len(rank)), 1)
        return lax.fori_loop(
            0, 5, lambda _, r: 0.15 + 0.85 * jax.ops.segment_sum((r / degree)[source], target, len(r)), rank
        )

    nodes, edges = d.n(200_000), d.n(4_000_000)
    return ranks, (d.index(nodes, edges), d.index(nodes, edges), d.uniform(nodes))


def shortest_paths(d):
    def square(_, lengths):
        return (lengths[:, :, None] + lengths[None]).min(1)

    return (lambda lengths: lax.fori_loop(0, 3, square, lengths)), (d.uniform(d.n(400), d.n(400)),)


def bit_fingerprints(d):
    def most_similar(a, b):
        common, either = (lax.population_count(f(a[:, None], b)).sum(-1) for f in (jnp.bitwise_and, jnp.bitwise_or))
        return (common / either).max(1)

    return most_similar, (d.index(2**31, d.n(1000), 32), d.index(2**31, 4000, 32))


CASES = cases(pagerank, shortest_paths, bit_fingerprints)
