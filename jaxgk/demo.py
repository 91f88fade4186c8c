"""jit beside jaxgk on a few real programs: `python -m jaxgk.demo`."""

from typing import Any

import jax
import numpy as np
from absl import app, flags

import jaxgk


def gravity(position: jax.Array, mass: jax.Array) -> jax.Array:
    delta = position[:, None] - position[None]
    return (delta * (mass * ((delta**2).sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)


def message_passing(features: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(jax.nn.relu(features[senders] - features[receivers]), receivers, len(features))


def rms_norm_gradient(x: jax.Array, gain: jax.Array, cotangent: jax.Array) -> Any:
    return jax.vjp(lambda x, gain: x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True)) * gain, x, gain)[1](cotangent)


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.softmax(q @ k.T / 8) @ v


def main(_: list[str]) -> int:
    rng, scale = np.random.default_rng(0), flags.FLAGS.scale

    def normal(rows: int, *rest: int) -> np.ndarray:
        return rng.standard_normal((max(int(rows * scale), 1), *rest), np.float32)

    features = normal(50_000, 64)
    programs: dict[Any, tuple] = {
        gravity: (normal(4000, 3), abs(normal(4000))),
        message_passing: (features, *rng.integers(0, len(features), (2, 12 * len(features)), np.int32)),
        rms_norm_gradient: (normal(8192, 2048), np.ones(2048, np.float32), normal(8192, 2048)),
        attention: (normal(8192, 64), normal(8192, 64), normal(8192, 64)),
    }
    agree = True
    for function, args in programs.items():
        comparison = jaxgk.compare(function)(*args)
        print(comparison, end="\n\n", flush=True)
        agree &= comparison.agrees is not False
    return not agree


if __name__ == "__main__":
    flags.DEFINE_float("scale", 1.0, "Multiplies each program's leading size.", lower_bound=0)
    app.run(main)
