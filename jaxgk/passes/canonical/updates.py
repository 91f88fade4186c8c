"""`where(p, x.at[i].set(v), x)` as an update that does nothing unless `p`, and so needs no second array."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.graph.program import Program, Writer
from jaxgk.graph.selects import Rewrite, Selects, case_number, replaced
from jaxgk.loops.expr import DTYPES
from jaxgk.ops.accumulations import SCATTERS, updates_of
from jaxgk.ops.atoms import Atom, shape, size, variables

Dimensions = tuple[int, ...]


def clipped(start: Any, last: int) -> Any:
    """The last place may be more than the start's type can hold."""
    return jnp.clip(start, 0, min(last, np.iinfo(start.dtype).max))


def _or_as_it_was(which: Any, operand: Any, update: Any, *args: Any) -> Any:
    *start, case = args
    old = lax.dynamic_slice(operand, start, update.shape, allow_negative_indices=False)
    return lax.select(which.reshape(()) == case, update, old)


def _or_nowhere(which: Any, indices: Any, case: int, along: Dimensions, last: Dimensions | None) -> Any:
    """`which` varies `along` some dimensions of the indices. They are clipped first, if `last` is given."""
    if last:
        indices = jnp.stack([clipped(indices[..., n], end) for n, end in enumerate(last)], -1)
    which = which.reshape([n for n in which.shape if n > 1]).transpose(np.argsort(along))
    return jnp.where(lax.broadcast_in_dim(which == case, indices.shape, sorted(along)), indices, -1)


def _last_start(scatter: JaxprEqn) -> Dimensions:
    numbers, dims = scatter.params["dimension_numbers"], shape(scatter.outvars[0])
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    lengths = (shape(updates_of(scatter))[d] for d in numbers.update_window_dims)
    window = [1 if d in single else next(lengths) for d in range(len(dims))]
    return tuple(dims[d] - window[d] for d in numbers.scatter_dims_to_operand_dims)


def _can_be_skipped(update: JaxprEqn, along: Dimensions) -> bool:
    """Whether it is a small update, which can be switched off for each problem `along` some dimensions."""
    name, result = update.primitive.name, update.outvars[0]
    if name not in SCATTERS or result.aval.dtype not in DTYPES or not 0 < 4 * size(updates_of(update)) <= size(result):
        return False
    if name == "dynamic_update_slice":
        return not along
    is_signed = size(update.invars[1]) > 0 and update.invars[1].aval.dtype.kind == "i"
    return is_signed and set(along) <= set(update.params["dimension_numbers"].operand_batching_dims)


def _skipped_unless(update: JaxprEqn, which: Atom, case: int, along: Dimensions) -> list[JaxprEqn]:
    writer, (operand, second, *rest), params = Writer(update), update.invars, update.params
    if update.primitive.name == "dynamic_update_slice":
        second = writer.call(_or_as_it_was, [which, *update.invars], case)
    else:
        numbers, is_clipped = params["dimension_numbers"], params["mode"] == lax.GatherScatterMode.CLIP
        batch = tuple(numbers.scatter_indices_batching_dims[numbers.operand_batching_dims.index(d)] for d in along)
        second = writer.call(_or_nowhere, [which, second], case, batch, _last_start(update) if is_clipped else None)
        params = params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "indices_are_sorted": False}
        params["unique_indices"] &= not is_clipped
    return [*writer.eqns, update.replace(invars=[operand, second, *rest], params=params)]


def _rewritten(selects: Selects, select: JaxprEqn) -> Rewrite:
    """Each case must update one array."""
    (which, along), cases = selects.condition(select.invars[0]), select.invars[1:]
    old, chains = list[JaxprEqn](), []
    for base in cases:
        own, chain = selects.only_for(select, base), list[JaxprEqn]()
        for eqn in reversed(own):
            # Another reader could look at a problem that has skipped the update.
            if eqn.outvars[0] is base and _can_be_skipped(eqn, along) and not (along and selects.readers[base][1:]):
                chain, base = [eqn, *chain], eqn.invars[0]
        chains.append((base, chain, own))
    if any(base is not chains[0][0] for base, _, _ in chains) or not any(chain for _, chain, _ in chains):
        return [], []
    writer = Writer(select)
    value, which, new = chains[0][0], writer.call(case_number, [which], len(cases)), writer.eqns
    for case, (_, chain, own) in enumerate(chains):
        for eqn in own:
            if eqn in chain:
                new += _skipped_unless(eqn.replace(invars=[value, *eqn.invars[1:]]), which, case, along)
                value = eqn.outvars[0]
            else:
                new.append(eqn)
        old += own
    return old, [*new[:-1], new[-1].replace(outvars=select.outvars)]


def conditional_updates(program: Program) -> Program:
    updated = {eqn.outvars[0] for eqn in program.eqns if eqn.primitive.name in SCATTERS}
    selects = [
        e for e in program.eqns if e.primitive.name == "select_n" and not updated.isdisjoint(variables(e.invars[1:]))
    ]
    changed = replaced(program, selects, _rewritten)
    return program if changed is program else conditional_updates(changed)
