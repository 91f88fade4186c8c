"""Prices and their sensitivities."""

import jax
import jax.numpy as jnp

from benchmarks.programs.draw import cases


def option_greeks(d):
    def price(spot, strike, volatility, years):
        spread = volatility * jnp.sqrt(years)
        d1 = (jnp.log(spot / strike) + 0.03 * years) / spread + spread / 2
        normal = jax.scipy.stats.norm.cdf
        return (spot * normal(d1) - strike * jnp.exp(-0.03 * years) * normal(d1 - spread)).sum()

    return jax.value_and_grad(price, (0, 2)), tuple(d.uniform(d.n(5_000_000)) + 0.5 for _ in range(4))


def asian_option_paths(d):
    def price(volatility, noise):
        paths = 100 * jnp.exp(jnp.cumsum(volatility * noise / 16 - volatility**2 / 512, 1))
        return jnp.maximum(paths.mean(1) - 100, 0).mean()

    return jax.value_and_grad(price), (jnp.float32(0.2), d.normal(d.n(50_000), 256))


CASES = cases(option_greeks, asian_option_paths)
