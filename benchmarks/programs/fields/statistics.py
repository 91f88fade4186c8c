"""Likelihoods, clustering and embeddings."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln, logsumexp

from benchmarks.programs.draw import cases


def kmeans_step(d):
    def step(points, centres):
        nearest = ((points[:, None] - centres[None]) ** 2).sum(-1).argmin(1)
        counts = jnp.bincount(nearest, length=len(centres))
        return jax.ops.segment_sum(points, nearest, len(centres)) / jnp.maximum(counts, 1)[:, None]

    return step, (jnp.round(d.normal(d.n(200_000), 12) * 8), jnp.round(d.normal(100, 12) * 8))


def mixture_likelihood_grad(d):
    def loss(means, log_scales, x):
        z = (x[:, None] - means) * jnp.exp(-log_scales)
        return -logsumexp((-0.5 * z**2 - log_scales).sum(-1), 1).mean()

    return jax.value_and_grad(loss, (0, 1)), (d.normal(40, 10), d.normal(40, 10) / 9, d.normal(d.n(100_000), 10))


def tsne_gradient(d):
    def loss(y, affinity):
        weight = 1 / (1 + ((y[:, None] - y[None]) ** 2).sum(-1))
        return -(affinity * jnp.log(weight / weight.sum())).sum()

    return jax.grad(loss), (d.normal(d.n(3500), 2), d.uniform(d.n(3500), d.n(3500)))


def hmm_forward(d):
    def likelihood(transition, emissions):
        def step(alpha, emission):
            return logsumexp(alpha[:, :, None] + transition, 1) + emission, None

        return logsumexp(lax.scan(step, emissions[0], emissions[1:])[0], 1)

    return likelihood, (jax.nn.log_softmax(d.normal(96, 96)), d.normal(30, d.n(256), 96))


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


def nearest_neighbours(d):
    def search(queries, points):
        return lax.top_k(-abs(queries[:, None] - points[None]).sum(-1), 5)[0]

    return search, (d.normal(d.n(1000), 24), d.normal(10_000, 24))


def poisson_regression_grad(d):
    def loss(effects, slope, group, x, count):
        rate = effects[group] + x @ slope
        return -(count * rate - jnp.exp(rate) - gammaln(count + 1)).mean()

    rows = d.n(3_000_000)
    args = d.normal(1000) / 9, d.normal(6) / 9, d.index(1000, rows), d.normal(rows, 6), jnp.floor(d.uniform(rows) * 9)
    return jax.value_and_grad(loss, (0, 1)), args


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


def survival_loss_grad(d):
    def loss(weight, x, time):
        risk = jnp.tanh(x @ weight).sum(1)
        return (logsumexp(jnp.where(time[None] >= time[:, None], risk[None], -jnp.inf), 1) - risk).mean()

    return jax.value_and_grad(loss), (d.normal(30, 16) / 9, d.normal(d.n(6000), 30), d.uniform(d.n(6000)))


CASES = cases(
    kmeans_step,
    mixture_likelihood_grad,
    tsne_gradient,
    hmm_forward,
    matrix_factorisation_grad,
    nearest_neighbours,
    poisson_regression_grad,
    topic_update,
    survival_loss_grad,
)
