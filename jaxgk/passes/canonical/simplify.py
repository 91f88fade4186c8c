"""Flattens calls, and puts equations in the form in which equal values are seen to be equal."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk import compat
from jaxgk.graph.inline import Inliner, is_identity
from jaxgk.graph.program import Program, fingerprint, producers, splice_call, users
from jaxgk.loops.expr import DTYPES
from jaxgk.loops.index import LANES, SHORT
from jaxgk.ops.accumulations import ARG_REDUCTIONS, REDUCTIONS
from jaxgk.ops.atoms import Atom, shape, size, variables
from jaxgk.ops.table import ELEMENTWISE, INDEXED
from jaxgk.passes.canonical.addends import into_addends
from jaxgk.passes.canonical.updates import conditional_updates
from jaxgk.passes.canonical.windows import as_grid, stacked_slices
from jaxgk.passes.context import Context
from jaxgk.planning import materialize

_MAKERS = {"real": ("complex", 0), "imag": ("complex", 1), "random_unwrap": ("random_wrap", 0)}
_NEUTRAL = {"add": 0, "add_any": 0, "sub": 0, "mul": 1, "div": 1}


def _reshaped(x: jax.Array, to: tuple[int, ...]) -> jax.Array:
    return lax.reshape(x, to)


def _only_moves_unit_axes(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "reshape":
        return eqn.params["dimensions"] is None
    if name == "transpose":
        moved = [d for d in eqn.params["permutation"] if shape(eqn.invars[0])[d] != 1]
        return moved == sorted(moved)
    is_reduction = name in REDUCTIONS and name != "dot_general" and name not in ARG_REDUCTIONS
    if not (is_reduction or name in ("squeeze", "broadcast_in_dim", "slice")):
        return False
    return size(eqn.invars[0]) == size(eqn.outvars[0]) > 0 and not isinstance(eqn.invars[0], Literal)


class Simplifier(Inliner):
    def __init__(self, has_windows: bool) -> None:
        super().__init__()
        self._has_windows = has_windows
        self._made: dict[Var, JaxprEqn] = {}
        self.known = ChainMap[Any, Sequence[Atom]]()

    def add(self, eqn: JaxprEqn, original: JaxprEqn | None = None) -> Sequence[Atom]:
        name = eqn.primitive.name
        if name not in INDEXED:
            return eqn.invars if is_identity(eqn) else super().add(eqn, eqn)
        if not all(atom.aval.dtype in DTYPES for atom in (*eqn.invars, *eqn.outvars)):
            return self._undone(eqn) or self._shared(eqn)
        if name == "concatenate" and size(eqn.outvars[0]):  # as in a roll by nothing
            eqn = eqn.replace(invars=[atom for atom in eqn.invars if size(atom)])
            if len(eqn.invars) == 1:
                return eqn.invars
        if name in ("concatenate", "stack") and self._has_windows and (stacked := self._stacked_slices(eqn)):
            return stacked
        if name == "convert_element_type" and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype:
            return eqn.invars
        if name == "select_n" and all(case is eqn.invars[1] for case in eqn.invars[2:]):  # as in a mapped cond
            return eqn.invars[1:2]
        if name in _NEUTRAL and (same := self._unchanged(eqn)):
            return same
        if name == "dot_general":
            eqn = self._through_transpose(self._through_transpose(eqn, 0), 1)
        if name == "transpose" and (first := self._view(eqn.invars[0], ("transpose",))):
            order = tuple(first.params["permutation"][d] for d in eqn.params["permutation"])
            if list(order) == sorted(order):
                return first.invars
            eqn = eqn.replace(invars=first.invars, params=eqn.params | {"permutation": order})
        if _only_moves_unit_axes(eqn):
            return self._reshape(eqn)
        if name == "convert_element_type" and isinstance(eqn.invars[0], Literal) and eqn.invars[0].val == 0:
            aval = eqn.outvars[0].aval  # so that an array of zeros is still seen to be one
            return [Literal(np.asarray(eqn.invars[0].val).astype(aval.dtype)[()], aval)]
        return (name in ELEMENTWISE and self._before_its_view(eqn)) or self._shared(eqn)

    def _shared(self, eqn: JaxprEqn) -> Sequence[Atom]:
        outvars = self.known.setdefault(fingerprint(eqn), eqn.outvars)
        if outvars is eqn.outvars:
            self.eqns.append(eqn)
            self._made.update(dict.fromkeys(outvars, eqn))
        return outvars

    def _view(self, atom: Atom, names: tuple[str, ...]) -> JaxprEqn | None:
        eqn = None if isinstance(atom, Literal) else self._made.get(atom)
        return (
            eqn
            if eqn and eqn.primitive.name in names and (eqn.primitive.name != "reshape" or _only_moves_unit_axes(eqn))
            else None
        )

    def _undone(self, eqn: JaxprEqn) -> list[Atom]:
        """What a complex number or a key was made of, if the equation takes that out again."""
        maker, position = _MAKERS.get(eqn.primitive.name, ("", 0))
        source = self._view(eqn.invars[0], (maker,)) if maker else None
        return [source.invars[position]] if source and shape(source.invars[position]) == shape(eqn.outvars[0]) else []

    def _stacked_slices(self, eqn: JaxprEqn) -> list[Atom]:
        """Many shifted slices of one array are a window, which is an axis like any other."""
        axis, result = eqn.params["axis" if eqn.primitive.name == "stack" else "dimension"], eqn.outvars[0]
        if len(eqn.invars) <= SHORT or shape(result)[axis] != len(eqn.invars) or size(result) < LANES * len(eqn.invars):
            return []
        unit_axes = (self._view(atom, ("reshape", "broadcast_in_dim")) for atom in eqn.invars)
        pieces = [view.invars[0] if view else atom for view, atom in zip(unit_axes, eqn.invars, strict=True)]
        slices = [found for piece in pieces if (found := self._view(piece, ("slice",)))]
        kinds = {(found.invars[0], shape(found.outvars[0]), found.params["strides"]) for found in slices}
        if len(slices) < len(pieces) or len(kinds) > 1:
            return []
        (source, dims, strides), starts = kinds.pop(), tuple(found.params["start_indices"] for found in slices)
        if dims != (*shape(result)[:axis], *shape(result)[axis + 1 :]) or not (slides := as_grid(starts)):
            return []
        static = slides, starts[0], strides or (1,) * len(dims), dims, axis
        return [self.call(stacked_slices, [source], *static, origin=eqn)]

    def _unchanged(self, eqn: JaxprEqn) -> list[Atom]:
        """The operand that `x + 0` or `x * 1` is, as it is to XLA. Around an update in a loop, it would be a copy."""
        name, result = eqn.primitive.name, eqn.outvars[0]
        for same, other in (eqn.invars, eqn.invars[::-1])[: 1 if name in ("sub", "div") else 2]:
            fill = materialize.fill_value(other, self._made)
            if fill is not None and fill.val == _NEUTRAL[name] and same.aval == result.aval:
                return [same]
        return []

    def _through_transpose(self, product: JaxprEqn, side: int) -> JaxprEqn:
        """`a.T @ b` as a product of `a` itself, whose order in memory the loops can then follow."""
        transpose = self._view(product.invars[side], ("transpose",))
        if transpose is None:
            return product
        order, numbers = transpose.params["permutation"], [list(pair) for pair in product.params["dimension_numbers"]]
        free = [source for d, source in enumerate(order) if all(d not in pair[side] for pair in numbers)]
        if free != sorted(free):
            return product
        for pair in numbers:
            pair[side] = tuple(order[d] for d in pair[side])
        invars = [transpose.invars[0] if n == side else atom for n, atom in enumerate(product.invars)]
        return product.replace(invars=invars, params=product.params | {"dimension_numbers": tuple(map(tuple, numbers))})

    def _reshape(self, eqn: JaxprEqn) -> Sequence[Atom]:
        earlier = self._view(eqn.invars[0], ("reshape", "squeeze", "broadcast_in_dim"))
        earlier = earlier if earlier and _only_moves_unit_axes(earlier) else None
        source, result = (earlier or eqn).invars[0], eqn.outvars[0]
        if shape(source) == shape(result):
            return [source]
        if earlier and eqn.primitive.name == "reshape":
            eqn = eqn.replace(invars=[source])
        elif earlier or (eqn.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim")):
            (eqn,) = splice_call(_reshaped, [source], result, eqn, shape(result))
        # The user's own spelling is kept, since the operation tables go by it, but all spellings share one result.
        return self.known.setdefault((source if isinstance(source, Var) else result, shape(result)), self._shared(eqn))

    def _before_its_view(self, eqn: JaxprEqn) -> Sequence[Atom] | None:
        """f(broadcast(x), broadcast(y)) is broadcast(f(x, y)), and the same for reshapes."""
        views = [self._view(atom, ("reshape", "broadcast_in_dim")) for atom in eqn.invars if shape(atom)]
        first, result = views[0] if views else None, eqn.outvars[0]
        if first is None or any(
            view is None or view.params != first.params or shape(view.invars[0]) != shape(first.invars[0])
            for view in views
        ):
            return None
        if eqn.primitive.name == "bitcast_convert_type" or shape(first.outvars[0]) != shape(result):
            return None
        operands = [self._made[atom].invars[0] if shape(atom) else atom for atom in eqn.invars]
        small = Var(jax.core.ShapedArray(shape(first.invars[0]), result.aval.dtype, result.aval.weak_type))
        computed = self.add(eqn.replace(invars=operands, outvars=[small]))
        return self.add(first.replace(invars=list(computed), outvars=[result], source_info=eqn.source_info))


def _swapped(product: JaxprEqn, transpose: JaxprEqn) -> JaxprEqn | None:
    """The product with its operands exchanged, if that is what the transpose of its result gives."""
    contracted, batch = product.params["dimension_numbers"]
    shared, rows = len(batch[0]), len(shape(product.invars[0])) - len(contracted[0])
    order = (*range(shared), *range(rows, len(shape(product.outvars[0]))), *range(shared, rows))
    precision = product.params["precision"]
    if order != tuple(transpose.params["permutation"]) or not (precision is None or isinstance(precision, tuple)):
        return None
    params = {"dimension_numbers": (contracted[::-1], batch[::-1]), "precision": precision and precision[::-1]}
    params |= {"out_sharding": None}
    return product.replace(invars=product.invars[::-1], outvars=transpose.outvars, params=product.params | params)


def _without_transposed_products(program: Program) -> Program:
    """The gradient of a weight comes as `transpose(dot(a, b))`, which is `dot(b, a)`."""
    made, readers, results = producers(program.eqns), users(program.eqns), set(variables(program.outputs))

    def changed(eqn: JaxprEqn) -> JaxprEqn:
        for var in variables(eqn.invars) if eqn.primitive.name == "transpose" else ():
            if var in made and made[var].primitive.name == "dot_general" and len(readers[var]) == 1:
                return (var not in results and _swapped(made[var], eqn)) or eqn
        return eqn

    return program.with_eqns(map(changed, program.eqns))


def _without_unread_vectors(eqn: JaxprEqn, live: set[Var]) -> JaxprEqn:
    if eqn.primitive.name != "eigh" or eqn.outvars[0] in live:
        return eqn
    return eqn.replace(outvars=[compat.DropVar(eqn.outvars[0].aval), eqn.outvars[1]])


def simplify(program: Program, context: Context) -> Program:
    has_windows = context.target.indexes_freely and not (context.no_kernels or context.table_refusal("windows"))
    program = _without_transposed_products(into_addends(Simplifier(has_windows).flattened(program)))
    return conditional_updates(program.pruned(_without_unread_vectors))
