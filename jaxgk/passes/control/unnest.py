"""Turns a program's scans, whiles and conds into blocks, in which inner equations read outer variables."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var, new_jaxpr_eqn, no_effects

from jaxgk import compat
from jaxgk.graph.barriers import unfilled_p
from jaxgk.graph.program import Program, Writer, bodies, literal, passed_into, producers, trace
from jaxgk.loops.expr import I32, U32
from jaxgk.ops.atoms import Atom, shape, size
from jaxgk.passes.canonical import order
from jaxgk.passes.canonical.simplify import Simplifier
from jaxgk.passes.canonical.updates import conditional_updates
from jaxgk.passes.memory.tile_loops import is_parallel_loop
from jaxgk.planning.control.blocks import Carry, Choice, Item, Loop


def _progression(counter: Any, first: int, step: int, aval: Any) -> Any:
    return lax.convert_element_type(counter, aval.dtype) * aval.dtype.type(step) + aval.dtype.type(first)


def _slice(stack: Any, position: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, position, keepdims=False, allow_negative_indices=False)


def _put(stack: Any, value: Any, position: Any) -> Any:
    return lax.dynamic_update_index_in_dim(stack, value, position, 0, allow_negative_indices=False)


def _if_going(going: Any, old: Any, new: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(going, old.shape, range(going.ndim)), new, old)


def _while_going(loop: JaxprEqn, going: Atom) -> Program:
    """A mapped loop's body, with an input more, which leaves the problems that are done as they are."""
    body, writer, test = bodies(loop)[1], Writer(loop), Var(going.aval)
    pairs = zip(body.inputs[-len(body.outputs) :], body.outputs, strict=True)
    ends = [writer.call(_if_going, [test, old, new]) if new is not old and size(old) else old for old, new in pairs]
    return conditional_updates(Program([test, *body.inputs], [*body.eqns, *writer.eqns], ends, body.constants))


def _step(inner: Var, first: Atom, following: Atom, made: dict[Var, JaxprEqn], trips: int) -> int | None:
    """By how much a carry grows in each step, if it is a whole number that is known throughout."""
    eqn = made.get(following) if isinstance(first, Literal) and isinstance(following, Var) else None
    if not eqn or eqn.primitive.name != "add" or eqn.invars[0] is not inner or not isinstance(eqn.invars[1], Literal):
        return None
    if inner.aval.dtype.kind != "i":
        return None
    step = int(eqn.invars[1].val)
    return step if abs(int(first.val)) + abs(step) * trips <= np.iinfo(inner.aval.dtype).max else None


def _move(source: Atom, to: Var) -> JaxprEqn:
    """The same value under a new name, which may have another layout."""
    params = {"shape": shape(to), "broadcast_dimensions": tuple(range(len(shape(to)))), "sharding": None}
    return new_jaxpr_eqn([source], [to], lax.broadcast_in_dim_p, params, no_effects)


class _Unnester(Simplifier):
    @contextlib.contextmanager
    def _block(self) -> Iterator[list[Item]]:
        outer, known = self.eqns, self.known
        self.eqns, self.known = [], known.new_child()
        yield self.eqns
        self.eqns, self.known = outer, known

    def moved(self, atom: Atom) -> Var:
        self.eqns.append(_move(atom, Var(atom.aval)))
        return self.eqns[-1].outvars[0]

    def _unfilled(self, var: Var) -> Var:
        self.eqns.append(new_jaxpr_eqn([], [Var(var.aval)], unfilled_p, {"shape": shape(var)}, no_effects))
        return self.eqns[-1].outvars[0]

    def _loop(self, loop: Loop, firsts: dict[Var, Atom], followings: dict[Var, Var]) -> dict[Var, Var]:
        """Adds a loop, and gives the last value of each carry."""
        changing = [var for var in followings if size(var)]
        loop.carries = [Carry(var, self.moved(firsts[var]), followings[var], Var(var.aval)) for var in changing]
        self.eqns.append(loop)
        return {carry.inner: carry.result for carry in loop.carries}

    def _scan(self, eqn: JaxprEqn) -> list[Atom]:
        (body,), (fixed, count), trips = bodies(eqn), compat.scan_counts(eqn), eqn.params["length"]
        if not trips:
            return [*eqn.invars[fixed : fixed + count], *eqn.outvars[count:]]
        inners, counter = [Var(var.aval) for var in body.inputs[fixed : fixed + count]], Var(ShapedArray((), I32))
        firsts, made = dict(zip(inners, eqn.invars[fixed:], strict=False)), producers(body.eqns)
        carried = list(zip(inners, body.inputs[fixed:], body.outputs, strict=False))
        steps = {new: n for new, old, end in carried if (n := _step(old, firsts[new], end, made, trips)) is not None}
        kept = {new: firsts[new] for new, old, end in carried if end is old}
        stacks = {Var(var.aval): self._unfilled(var) for var in eqn.outvars[count:]}
        with self._block() as items:
            at = self.call(_progression, [counter], trips - 1, -1, counter.aval) if eqn.params["reverse"] else counter
            values = kept | {
                v: self.call(_progression, [counter], int(firsts[v].val), n, v.aval) for v, n in steps.items()
            }
            slices = [self.call(_slice, [stack, at]) for stack in eqn.invars[fixed + count :]]
            ends = self.inline(body, [*eqn.invars[:fixed], *(values.get(var, var) for var in inners), *slices])
            ends[count:] = [self.call(_put, [stack, y, at]) for stack, y in zip(stacks, ends[count:], strict=True)]
            pairs = zip((*inners, *stacks), ends, strict=True)
            followings = {var: self.moved(end) for var, end in pairs if var not in values and size(var)}
        lasts = kept | self._loop(Loop([], items, counter, trips, is_parallel_loop(eqn)), firsts | stacks, followings)
        lasts |= {var: literal(int(firsts[var].val) + step * trips, var.aval.dtype) for var, step in steps.items()}
        return [lasts.get(var, var) for var in (*inners, *stacks)]

    def _while(self, eqn: JaxprEqn) -> list[Atom]:
        (test, body), (of_test, of_body), count = bodies(eqn), passed_into(eqn), len(eqn.outvars)
        inners = [Var(var.aval) for var in eqn.outvars]
        firsts = dict(zip(inners, of_body[-count:], strict=True))
        kept = {
            v: firsts[v] for v, old, end in zip(inners, body.inputs[-count:], body.outputs, strict=True) if end is old
        }
        values = [kept.get(var, var) for var in inners]
        with self._block() as before:
            (going,) = self.inline(test, [*of_test[:-count], *values])
            any_going = self.moved(self.call(jnp.any, [going]) if shape(going) else going)
            with self._block() as items:
                piece, given = (_while_going(eqn, going), [going]) if shape(going) else (body, [])
                ends = dict(zip(inners, self.inline(piece, [*given, *of_body[:-count], *values]), strict=True))
                ends = {var: end for var, end in ends.items() if var not in kept and size(var)}
                followings = {var: self.moved(end) for var, end in ends.items()}
        lasts = kept | self._loop(Loop([], items, before=before, test=any_going), firsts, followings)
        return [lasts.get(var, var) for var in inners]

    def _cond(self, eqn: JaxprEqn) -> Sequence[Atom]:
        choice = Choice(self.moved(eqn.invars[0]), [], [], [var for var in eqn.outvars if size(var)])
        for body in bodies(eqn):
            with self._block() as items:
                choice.outputs.append([self.moved(end) for end in self.inline(body, eqn.invars[1:]) if size(end)])
            choice.parts.append(items)
        self.eqns.append(choice)
        return eqn.outvars

    def add(self, eqn: JaxprEqn, original: JaxprEqn | None = None) -> Sequence[Atom]:
        if not any(map(size, eqn.outvars)):
            return eqn.outvars
        if function := order.expansion(eqn):
            piece = trace(functools.partial(function, **eqn.params), (atom.aval for atom in eqn.invars))
            return self.inline(piece, eqn.invars)
        if eqn.primitive is unfilled_p:
            return [self._unfilled(eqn.outvars[0])]
        if eqn.primitive.name == "pure_callback":
            self.constants[number := Var(ShapedArray((), U32))] = eqn
            eqn = eqn.replace(invars=[number, *map(self.moved, eqn.invars)])
        opened = {"scan": self._scan, "while": self._while, "cond": self._cond}.get(eqn.primitive.name)
        return opened(eqn) if opened else super().add(eqn)


class Unnested(NamedTuple):
    """Only moves read the inputs and constants, and make the outputs."""

    items: list[Item]
    outputs: list[Var]
    constants: dict[Var, Any]  # arrays, and the equations of callbacks


def unnested(program: Program) -> Unnested:
    unnester = _Unnester(has_windows=True)
    inputs = [unnester.moved(var) if size(var) else var for var in program.inputs]
    outputs = list(map(unnester.moved, unnester.inline(program, inputs)))
    moves = [_move(Var(var.aval), var) for var in unnester.constants if size(var)]
    constants = {move.invars[0]: unnester.constants[move.outvars[0]] for move in moves}
    return Unnested([*moves, *unnester.eqns], outputs, constants)
