"""How the time of the passes grows with the size of a program: `python -m benchmarks.planning`."""

import time

import jax
import jax.numpy as jnp
from absl import app, flags
from jax import lax
from tabulate import tabulate

from jaxgk.graph.program import Program
from jaxgk.options import Options
from jaxgk.passes import pipeline
from jaxgk.passes.context import Strategy
from jaxgk.staging.door import context_for

SIZES = flags.DEFINE_list("sizes", ["10000", "100000"], "Numbers of equations.")
ONLY = flags.DEFINE_list("only", None, "Names of graphs.")


def chain(x, count):
    for step in range(count // 2):
        x = lax.tanh(x + float(step))
    return x


def chain_of_norms(x, count):
    for _ in range(count // 5):
        x = lax.tanh(x - lax.broadcast_in_dim(lax.reduce_sum(x * x, [1]), x.shape, [0]))
    return x


def chain_with_residuals(x, count):
    """Each value is needed again at the far end, as in a gradient."""
    saved = []
    for _ in range(count // 6):
        saved.append(lax.tanh(x * 2.0))
        x = lax.dot(saved[-1], x)
    for value in reversed(saved):
        x = lax.dot(x * value + 1.0, x)
    return x


def wide_maps(x, count):
    return [lax.tanh(x * float(branch + 2) + 1.0) for branch in range(count // 3)]


def wide_sums(x, count):
    return sum(lax.reduce_sum(lax.tanh(x * float(branch + 2)), [1]) for branch in range(count // 4))


GRAPHS = (chain, chain_of_norms, chain_with_residuals, wide_maps, wide_sums)


def seconds(graph, count):
    """Of the passes alone. JAX's own tracing is not counted."""
    jaxpr = jax.make_jaxpr(graph, static_argnums=1)(jax.ShapeDtypeStruct((512, 512), jnp.float32), count)
    start = time.perf_counter()
    pipeline.planner(Program.of(jaxpr), context_for(Options(), "cpu"))(Strategy())
    return time.perf_counter() - start


def main(_):
    graphs = [graph for graph in GRAPHS if not ONLY.value or graph.__name__ in ONLY.value]
    rows = [[graph.__name__, *(seconds(graph, int(count)) for count in SIZES.value)] for graph in graphs]
    print(tabulate(rows, ["seconds for equations:", *SIZES.value], "github", ".2f"))


if __name__ == "__main__":
    app.run(main)
