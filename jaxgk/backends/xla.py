"""Hands a kernel's equations to XLA, on any platform, in such a way that its recomputation is not undone."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.barriers import tied
from jaxgk.graph.kernel import Kernel
from jaxgk.graph.program import Program, Writer, producers, splice, trace
from jaxgk.ops import table
from jaxgk.ops.accumulations import SCATTERS, never_collides
from jaxgk.ops.atoms import Atom, nbytes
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


def _zero(source: Any) -> Any:
    """Which no compiler knows to be one: an odd square is 1 modulo 8."""
    number = lax.convert_element_type(jnp.real(source[(0,) * source.ndim]), jnp.uint32)
    return (number * number) & ((number * number) >> 2) & 1


def _fence(value: Any, zero: Any) -> Any:
    if value.dtype.kind == "c":
        return lax.complex(_fence(value.real, zero), _fence(value.imag, zero))
    bits = np.dtype(f"u{value.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.bitcast_convert_type(value, bits) ^ zero.astype(bits), value.dtype)


def _fenced(kernel: Kernel, eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """XLA would join a product to a sum in one copy and not in another. It cannot through an integer operation."""
    writer, names = Writer(eqns[0]), dict[Var, Var]()
    zero = writer.call(_zero, [min(kernel.inputs, key=nbytes)])

    def behind_a_fence(atom: Atom) -> Atom:
        if isinstance(atom, Var) and atom not in names and table.is_inexact(atom.aval.dtype):
            names[atom] = writer.call(_fence, [atom, zero])
        return names.get(atom, atom) if isinstance(atom, Var) else atom

    for eqn in eqns:
        if kernel.fenced.isdisjoint(eqn.outvars):
            writer.eqns.append(eqn)
            continue
        (result,), bare = eqn.outvars, Var(eqn.outvars[0].aval)
        writer.eqns.append(eqn.replace(invars=list(map(behind_a_fence, eqn.invars)), outvars=[bare]))
        writer.assign([names.setdefault(result, result)], [writer.call(_fence, [bare, zero])])
    return writer.eqns


def _tied(value: Any, *rest: Any) -> Any:
    *others, salt = rest
    return tied(value, others, salt)


def program(kernel: Kernel, number: int, options: Options) -> Program:
    """Of the program's `number`-th kernel. What it recomputes starts from operands tied to its other ones."""
    eqns, writer, names = list(kernel.eqns), Writer(kernel.eqns[0]), dict[Var, Var]()
    if options.deterministic and options.target == "gpu":
        eqns = [part for eqn in eqns for part in _in_a_fixed_order(eqn)]
    if kernel.fenced and kernel.inputs:
        eqns = _fenced(kernel, eqns)
    again = [] if kernel.is_declined else [var for var in producers(kernel.eqns) if var in kernel.recomputed]
    sources = kernel.sources_of(again)
    later = [*(var for var in kernel.inputs if var not in sources), *kernel.after]
    for var in sources:
        names[var] = writer.call(_tied, [var, *(later or [var])], number)
    if kernel.after and kernel.inputs and not sources:
        smallest = min(kernel.inputs, key=nbytes)
        names[smallest] = writer.call(_tied, [smallest, *kernel.after], 0)
    body = Program([*kernel.inputs, *kernel.after], eqns, kernel.outputs)
    return body.with_eqns([*writer.eqns, *body.renamed(names).eqns]) if names else body
