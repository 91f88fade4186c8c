"""The gradient of `x[i]` is `y + update(zeros, few)`. As an update of `y`, it needs no array of zeros."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.program import Program, Writer, producers, users
from jaxgk.ops.accumulations import updates_of
from jaxgk.ops.atoms import Atom, shape, size, variables
from jaxgk.passes.canonical.updates import clipped
from jaxgk.planning.materialize import fill_value

LONGEST = 16  # chain of updates that is moved, which keeps a long sum linear
_UPDATES = ("scatter-add", "dynamic_update_slice")


def _added_at(array: Any, window: Any, *start: Any) -> Any:
    dims, limits = tuple(range(array.ndim)), np.subtract(array.shape, window.shape)
    corner = [clipped(at, last).astype(np.int32) for at, last in zip(start, limits.tolist(), strict=True)]
    numbers = lax.ScatterDimensionNumbers(dims, (), dims)
    return lax.scatter_add(array, jnp.stack(corner), window, numbers, unique_indices=True, mode="promise_in_bounds")


def into_addends(program: Program) -> Program:
    made, readers, results = producers(program.eqns), users(program.eqns), set(variables(program.outputs))

    def from_zeros(total: Atom) -> list[JaxprEqn]:
        """The updates that add a few elements to zeros, and that only one sum reads."""
        links: list[JaxprEqn] = []
        while isinstance(total, Var) and total in made and not readers[total][1:] and total not in results:
            is_added = not links or links[-1].primitive.name == "scatter-add"
            if made[total].primitive.name not in _UPDATES or not is_added or len(links) == LONGEST:
                break
            links.append(made[total])
            total = links[-1].invars[0]
        # With many updates, the wait for y would cost a second sweep over what they are made from.
        is_sparse = links and 4 * sum(size(updates_of(link)) for link in links) <= size(total) < 2**31
        fill = fill_value(total, made) if is_sparse else None
        return links[::-1] if fill is not None and fill.val == 0 else []

    def changed(eqn: JaxprEqn) -> list[JaxprEqn]:
        for value, total in (eqn.invars, eqn.invars[::-1]) if eqn.primitive.name == "add_any" else ():
            if shape(value) == shape(total) and (links := from_zeros(total)):
                writer = Writer(links[-1])
                for link in links:
                    if link.primitive.name == "scatter-add":
                        writer.eqns.append(link.replace(invars=[value, *link.invars[1:]], outvars=[Var(total.aval)]))
                    else:
                        writer.call(_added_at, [value, *link.invars[1:]])
                    value = writer.eqns[-1].outvars[0]
                writer.eqns[-1] = writer.eqns[-1].replace(outvars=eqn.outvars)
                made.update(producers(writer.eqns))
                return writer.eqns
        return [eqn]

    return program.with_eqns(new for eqn in program.eqns for new in changed(eqn))
