"""Hands a kernel's equations to XLA, on any platform, in such a way that its recomputation is not undone."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.graph.barriers import tied
from jaxgk.graph.kernel import Kernel
from jaxgk.graph.program import Program, evaluate, producers, splice, trace
from jaxgk.ops.accumulations import SCATTERS, never_collides
from jaxgk.options import Options


def _sorted_scatter_add(eqn: JaxprEqn, operand: Any, indices: Any, updates: Any) -> Any:
    """A scatter-add with no atomics: the updates are sorted by their target, and each run is summed by a scan."""
    window, inserted, indexed, batch, index_batch = eqn.params["dimension_numbers"]
    widths = iter(updates.shape[d] for d in window)
    sizes = [1 if d in (*inserted, *batch) else next(widths) for d in range(operand.ndim)]
    mode = "clip" if eqn.params["mode"] == lax.GatherScatterMode.CLIP else "fill"
    dimensions = lax.GatherDimensionNumbers(window, inserted, indexed, batch, index_batch)
    places = jnp.arange(operand.size).reshape(operand.shape)
    targets = lax.gather(places, indices, dimensions, sizes, mode=mode, fill_value=operand.size).ravel()
    targets, terms = lax.sort((targets, updates.ravel()), num_keys=1)

    def meet(left: Any, right: Any) -> Any:
        return right[0], jnp.where(left[0] == right[0], left[1] + right[1], right[1])

    totals = lax.associative_scan(meet, (targets, -terms if eqn.primitive.name == "scatter-sub" else terms))[1]
    is_last = jnp.append(targets[:-1] != targets[1:], True)
    return operand.ravel().at[jnp.where(is_last, targets, operand.size)].add(totals, mode="drop").reshape(operand.shape)


def _in_a_fixed_order(eqn: JaxprEqn) -> list[JaxprEqn]:
    if SCATTERS.get(eqn.primitive.name) != "add" or never_collides(eqn) or eqn.outvars[0].aval.dtype.kind != "f":
        return [eqn]
    piece = trace(functools.partial(_sorted_scatter_add, eqn), (atom.aval for atom in eqn.invars))
    return splice(piece, eqn.invars, eqn.outvars, eqn)


def run(kernel: Kernel, number: int, options: Options, args: list[Any]) -> list[Any]:
    """Traces the program's `number`-th kernel. What it recomputes starts from operands tied to its other ones."""
    values = dict(zip(kernel.inputs, map(jnp.asarray, args), strict=True))
    sources = kernel.sources_of([var for var in producers(kernel.eqns) if var in kernel.recomputed])
    if sources:
        later = [value for var, value in values.items() if var not in sources]
        values |= {var: tied(values[var], later or [values[var]], number) for var in sources}
    eqns = kernel.eqns
    if options.deterministic and options.target == "gpu":
        eqns = [part for eqn in eqns for part in _in_a_fixed_order(eqn)]
    return evaluate(Program(kernel.inputs, eqns, kernel.outputs).to_jaxpr(), *values.values())
