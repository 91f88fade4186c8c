"""jaxgk beside `jax.checkpoint` placed by hand, on the MEMORY programs: `python -m benchmarks.by_hand`.

Each loss is cut into 1, 4, 8 or 16 equal runs of equations, which are its layers or parts of them, and each run is
checkpointed under one of three policies.
"""

import itertools
import timeit
from unittest import mock

import jax
from absl import app
from tabulate import tabulate

import jaxgk
from benchmarks.programs import workloads
from jaxgk.graph.program import Program, evaluate, free_variables, producers
from jaxgk.report import memory

POLICIES = {
    "nothing": None,
    "products": jax.checkpoint_policies.dots_saveable,
    "weight products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}


def checkpointed(loss, runs, policy):
    def cut(*args):
        program = Program.of(jax.make_jaxpr(loss)(*args))
        values = program.constants | dict(zip(program.inputs, jax.tree.leaves(args), strict=True))
        length = -(-len(program.eqns) // runs)
        for start in range(0, len(program.eqns), length):
            eqns, needed = (
                program.eqns[start : start + length],
                {*free_variables(program.eqns[start + length :]), *program.outputs},
            )
            piece = Program(free_variables(eqns), eqns, [var for var in producers(eqns) if var in needed])
            run = jax.checkpoint(lambda *a, jaxpr=piece.to_jaxpr(): evaluate(jaxpr, *a), policy=policy)  # noqa: B008
            values |= zip(piece.outputs, run(*(values[var] for var in piece.inputs)), strict=True)
        return values[program.outputs[0]]

    return cut


def variant(name, runs, policy):
    def around(differentiate):
        return lambda loss, *rest: differentiate(checkpointed(loss, runs, policy), *rest)

    with mock.patch.multiple(jax, grad=around(jax.grad), value_and_grad=around(jax.value_and_grad)):
        return workloads.MEMORY[name]()


def main(_):
    rows = []
    for name, build in workloads.MEMORY.items():
        measured = {}
        for runs, saved in itertools.product((1, 4, 8, 16), POLICIES):
            function, args = variant(name, runs, POLICIES[saved])
            measured[f"{runs} runs, saving {saved}"] = measure(jax.jit(function), args)
        function, args = build()
        picks = {min(measured, key=lambda key, n=n: measured[key][n]) for n in (0, 1)}
        rows += [(name, key, *measured[key]) for key in sorted(picks)]
        rows.append((name, "jaxgk", *measure(jaxgk.optimize(function), args)))
    print(tabulate(rows, ["", "fastest and smallest placements", "ms", "MiB"], "github", ".0f"))


def measure(jitted, args):
    results = jax.block_until_ready(jitted(*args))
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(jitted(*args)), number=1, repeat=2))
    return 1e3 * seconds, memory.meter(results)[1](jitted, *args) / 2**20


if __name__ == "__main__":
    app.run(main)
