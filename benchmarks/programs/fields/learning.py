"""Layers and losses of neural networks."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp

from benchmarks.programs.draw import cases


def contrastive_loss_grad(d):
    def loss(a, b):
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        logits = 10 * a @ b.T
        return (logsumexp(logits, 0) + logsumexp(logits, 1) - 20 * (a * b).sum(1)).mean()

    return jax.value_and_grad(loss, (0, 1)), (d.normal(d.n(6000), 64), d.normal(d.n(6000), 64))


def ranking_loss_grad(d):
    def loss(score, label):
        is_better = label[:, :, None] > label[:, None]
        return jnp.where(is_better, jax.nn.softplus(score[:, None] - score[:, :, None]), 0).sum()

    return jax.grad(loss), (d.normal(d.n(400), 200), d.index(5, d.n(400), 200))


def focal_loss_grad(d):
    def loss(logits, labels):
        log_p = jax.nn.log_softmax(logits)
        return -(jax.nn.one_hot(labels, 21) * (1 - jnp.exp(log_p)) ** 2 * log_p).sum(-1).mean()

    return jax.value_and_grad(loss), (d.normal(d.n(12), 256, 256, 21), d.index(21, d.n(12), 256, 256))


def linear_recurrence_grad(d):
    def loss(decay, inputs, readout):
        def step(state, x):
            state = jax.nn.sigmoid(decay * x[..., None]) * state + x[..., None]
            return state, (state * readout).sum(-1)

        return (lax.scan(step, jnp.zeros((*inputs.shape[1:], 16), inputs.dtype), inputs)[1] ** 2).mean()

    return jax.grad(loss, (0, 2)), (d.normal(128, 16), d.normal(256, d.n(16), 128), d.normal(128, 16))


def separable_block_grad(d):
    def loss(depthwise, expand, project, x):
        h = lax.conv_general_dilated(x, depthwise, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 48)
        h = (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-6)
        return ((x + jax.nn.gelu(h @ expand, approximate=False) @ project) ** 2).mean()

    args = d.normal(7, 7, 1, 48), d.normal(48, 192) / 7, d.normal(192, 48) / 14, d.normal(d.n(16), 56, 56, 48)
    return jax.grad(loss, (0, 1, 2)), args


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


def distillation_loss_grad(d):
    def loss(student, teacher):
        target = jax.nn.log_softmax(teacher / 2)
        return (jnp.exp(target) * (target - jax.nn.log_softmax(student / 2))).sum(-1).mean()

    return jax.value_and_grad(loss), (d.normal(d.n(1500), 10_000), d.normal(d.n(1500), 10_000))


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


CASES = cases(
    contrastive_loss_grad,
    ranking_loss_grad,
    focal_loss_grad,
    linear_recurrence_grad,
    separable_block_grad,
    lstm_grad,
    distillation_loss_grad,
    expert_routing_grad,
)
