"""Writes complex arithmetic as arithmetic on real and imaginary parts, so that it fuses like any other."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.program import Program, Writer, needed_for, producers, splice_call
from jaxgk.ops.atoms import Atom, size
from jaxgk.ops.table import MOVES
from jaxgk.passes.context import Context
from jaxgk.planning.profit import SMALLEST

Pair = tuple[Any, ...]  # the real part, and the imaginary one


def _multiply(a: Any, b: Any, c: Any, d: Any) -> Pair:
    return lax.sub(lax.mul(a, c), lax.mul(b, d)), lax.add(lax.mul(b, c), lax.mul(a, d))


def _square(a: Any, b: Any) -> Pair:
    """As JAX has it, with no cancellation."""
    is_zero = (abs(a) == abs(b)) & lax.is_finite(a)
    return lax.select(is_zero, lax.full_like(a, 0), (a - b) * (a + b)), a * b * 2


def _exp(a: Any, b: Any) -> Pair:
    """As XLA has it: the size may overflow where a part does not, and a real argument gives a real result."""
    size, root = lax.exp(a), lax.exp(a * 0.5)
    parts = [lax.select(size == np.inf, root * turn * root, size * turn) for turn in (lax.cos(b), lax.sin(b))]
    is_lost, zero = ~lax.is_finite(b) & (abs(a) == np.inf), lax.full_like(b, 0)  # the size is known, and no angle
    return lax.select(is_lost, size, parts[0]), lax.select((b == 0) | (is_lost & (a < 0)), zero, parts[1])


def _abs(a: Any, b: Any) -> tuple[Any]:
    large, small = lax.max(abs(a), abs(b)), lax.min(abs(a), abs(b))
    ratio = lax.select(large == small, lax.full_like(a, 1), small / large)
    is_infinite = (abs(a) == np.inf) | (abs(b) == np.inf)
    return (lax.select(is_infinite, lax.full_like(a, np.inf), large * lax.sqrt(1 + ratio * ratio)),)


_ARITHMETIC: dict[str, Callable[..., tuple]] = {
    "mul": _multiply,
    "square": _square,
    "conj": lambda a, b: (a, -b),
    "real": lambda a, _: (a,),
    "imag": lambda _, b: (b,),
    "exp": _exp,
    "abs": _abs,
}
# These act on each part alone. So do moves, which are split only if a user needs their parts.
_LINEAR = frozenset({"add", "add_any", "sub", "neg", "reduce_sum", "scatter-add", "select_n"})


def _is_complex(atom: Atom) -> bool:
    return getattr(atom.aval.dtype, "kind", "") == "c"


def _part(atom: Atom) -> Any:
    return jax.core.ShapedArray(atom.aval.shape, np.finfo(atom.aval.dtype).dtype)


def _scatter_add(operand: Any, indices: Any, updates: Any, *params: Any) -> Any:
    return lax.scatter_add(operand, indices, updates, **dict(params))


def _widened(x: Any, dtype: np.dtype) -> Pair:
    return lax.convert_element_type(x, dtype), lax.full(x.shape, 0, dtype)


def _spread(a: Any, b: Any, shape: tuple[int, ...]) -> tuple:
    return tuple(x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(x.ndim)) for x in (a, b))


def _same(x: Any) -> Any:
    return x


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.moves = producers(eqn for eqn in program.eqns if eqn.primitive.name in MOVES)
        self.eqns, self.known = list[JaxprEqn](), dict[Any, Pair]()

    def _call(self, function: Any, operands: list[Atom], origin: JaxprEqn, *static: Any) -> list[Var]:
        writer = Writer(origin)
        results = writer.calls(function, operands, *static)
        self.eqns += writer.eqns
        return results

    def parts(self, atom: Atom, user: JaxprEqn) -> Pair:
        if not _is_complex(atom):
            return atom, atom
        if isinstance(atom, Literal):
            value = np.asarray(atom.val, atom.aval.dtype)
            return Literal(value.real[()], _part(atom)), Literal(value.imag[()], _part(atom))
        if atom in self.moves and atom not in self.known:
            for move in needed_for([atom], self.moves, lambda var: var in self.known or not _is_complex(var)):
                self._on_each_part(move)
        elif atom not in self.known:
            self.known[atom] = self._call(lax.real, [atom], user)[0], self._call(lax.imag, [atom], user)[0]
        return self.known[atom]

    def _on_each_part(self, eqn: JaxprEqn) -> None:
        operands, results = [self.parts(atom, eqn) for atom in eqn.invars], []
        for side, part in enumerate((np.real, np.imag)):
            invars, params = [pair[side] for pair in operands], eqn.params
            if params.get("fill_value") is not None:
                params = params | {"fill_value": float(part(params["fill_value"]))}
            if eqn.primitive.name == "scatter-add":  # its parameters hold a jaxpr that adds complex numbers
                names = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
                results.append(self._call(_scatter_add, invars, eqn, *((name, params[name]) for name in names)))
            else:
                results.append([Var(_part(var)) for var in eqn.outvars])
                self.eqns.append(eqn.replace(invars=invars, outvars=results[-1], params=params))
        self.known.update(zip(eqn.outvars, zip(*results, strict=True), strict=True))

    def add(self, eqn: JaxprEqn) -> None:
        name, result = eqn.primitive.name, next(iter(eqn.outvars), None)
        from_complex, to_complex = any(map(_is_complex, eqn.invars)), any(map(_is_complex, eqn.outvars))
        if name == "complex":
            self.known[result] = tuple(self._call(_spread, eqn.invars, eqn, eqn.outvars[0].aval.shape))
        elif name == "convert_element_type" and to_complex and not from_complex:
            self.known[result] = tuple(self._call(_widened, eqn.invars, eqn, _part(result).dtype))
        elif name in _LINEAR and to_complex:
            self._on_each_part(eqn)
        elif name in _ARITHMETIC and all(map(_is_complex, eqn.invars)) and eqn.params.get("out_dtype") is None:
            parts = self._call(_ARITHMETIC[name], [part for atom in eqn.invars for part in self.parts(atom, eqn)], eqn)
            if not to_complex:
                self.eqns += splice_call(_same, parts, result, eqn)
                return
            self.known[result] = tuple(parts)
        else:
            self.eqns.append(eqn)
            return
        self.eqns += splice_call(lax.complex, list(self.known[result]), result, eqn)


def split_complex(program: Program, context: Context) -> Program:
    """The program itself if there is nothing to gain. Otherwise it needs simplifying again."""
    least = SMALLEST if context.options.backend == "auto" else 1
    has_work = any(
        eqn.primitive.name in _ARITHMETIC.keys() - {"real", "imag"} | _LINEAR
        and any(_is_complex(atom) and size(atom) >= least for atom in eqn.invars)
        for eqn in program.eqns
    )
    if context.no_kernels or not context.target.holds_complex or not has_work:
        return program
    splitter = _Splitter(program)
    for eqn in program.eqns:
        splitter.add(eqn)
    return program.with_eqns(splitter.eqns)
