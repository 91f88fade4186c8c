"""The least time that each program could take on this machine: `python -m benchmarks.floors`.

A floor is the larger of two times. One is for reading the arguments and writing the results once, at the speed of a
large sum. The other is for the arithmetic, at the speed of a large matrix product, with a multiply-add or an elementary
function as one operation, and one trip through each while loop.
"""

import math

import jax
import jax.numpy as jnp
from absl import app
from jax.extend.core import jaxprs_in_params

import jaxgk
from benchmarks.suites import PLAIN, load, programs
from jaxgk.ops import accumulations
from jaxgk.ops.atoms import nbytes, size
from jaxgk.ops.table import ELEMENTWISE, PRODUCTS
from jaxgk.planning import matmul
from jaxgk.report.timing import fastest, of_call


def operations(jaxpr):
    total = 0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name in PRODUCTS:
            total += size(eqn.outvars[0]) * matmul.sides(eqn)[2]
        elif name in accumulations.SCATTERS:
            total += size(accumulations.updates_of(eqn))
        elif name in ELEMENTWISE or name in accumulations.REDUCTIONS:
            # A multiplication and an addition can run as one, and beside another addition.
            total += max(map(size, (*eqn.invars, *eqn.outvars))) / 3
        else:
            total += eqn.params.get("length", 1) * sum(map(operations, jaxprs_in_params(eqn.params)))
    return total


def rate(amount, function, *args):
    return amount / fastest([of_call(jaxgk.optimize(function), *args)], 2)[0]


def main(arguments):
    stream, square = jnp.ones(2**27), jnp.ones((2048, 2048))
    bandwidth, peak = (
        rate(stream.nbytes, jnp.sum, stream),
        rate(math.prod(square.shape) * 2048, jnp.dot, square, square),
    )
    print(f"{bandwidth / 1e9:.0f} GB/s, {peak / 1e9:.0f} billion multiply-adds a second")
    for suite in arguments[1:] or PLAIN:
        for name in programs(suite):
            function, args = load(suite, name)
            jaxpr = jaxgk.explain(function, backend="xla")(*args).jaxpr_before.jaxpr
            moved = sum(nbytes(atom) for atom in (*jaxpr.invars, *jaxpr.outvars))
            print(f"{name} {max(moved / bandwidth, operations(jaxpr) / peak) * 1e3:.2f} ms", flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    app.run(main)
