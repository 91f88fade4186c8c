"""A jaxpr in the form that passes edit, and the few questions that all of them ask of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params, new_jaxpr_eqn, no_effects, primitives
from jax.interpreters import mlir

from jaxgk import compat
from jaxgk.graph import origins
from jaxgk.ops.atoms import Atom, variables

_WIDE_TYPES = tuple(map(np.dtype, ("i8", "u8", "f8", "c16")))
# The equations whose bodies get the same passes as the program around them.
BODY_PARAMS = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
}


def producers(eqns: Iterable[JaxprEqn]) -> dict[Var, JaxprEqn]:
    return {var: eqn for eqn in eqns for var in eqn.outvars}


def users(eqns: Iterable[JaxprEqn]) -> defaultdict[Var, list[JaxprEqn]]:
    """The equations that read each variable, once for each time that they do."""
    found = defaultdict(list)
    for eqn in eqns:
        for var in variables(eqn.invars):
            found[var].append(eqn)
    return found


def free_variables(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """What the equations read and do not compute, in order of first use."""
    made = producers(eqns)
    return list(dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made))


def fingerprint(eqn: JaxprEqn, name: Callable[[Var], Any] = lambda var: var) -> tuple:
    """Equal for equations that have an index rule and compute the same from operands of the same `name`."""
    operands = ((a.aval.dtype, np.asarray(a.val).tobytes()) if type(a) is Literal else name(a) for a in eqn.invars)
    params = [(key, repr(value) if key == "fill_value" else value) for key, value in eqn.params.items()]
    return eqn.primitive, *operands, *params


def needed_for(results: Iterable[Atom], made: dict[Var, JaxprEqn], given: Callable[[Var], bool]) -> list[JaxprEqn]:
    """The equations that compute `results` from the variables that are `given` or not in `made`, in order."""
    order, seen = [], set()
    stack = [(made[var], False) for var in reversed(variables(results)) if var in made]
    while stack:
        eqn, ready = stack.pop()
        if ready:
            order.append(eqn)
        elif eqn.outvars[0] not in seen:
            seen.add(eqn.outvars[0])
            stack.append((eqn, True))
            stack += [(made[var], False) for var in reversed(variables(eqn.invars)) if var in made and not given(var)]
    return order


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    inputs: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outputs: Sequence[Atom]
    constants: dict[Var, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(jaxpr: Any) -> Program:
        whole = compat.closed(jaxpr)
        inner = whole.jaxpr
        return Program(inner.invars, inner.eqns, inner.outvars, dict(zip(inner.constvars, whole.consts, strict=True)))

    def to_jaxpr(self, is_high: bool = False) -> compat.Closed:
        return compat.make_jaxpr(self.constants, self.inputs, self.outputs, self.eqns, is_high)

    def with_eqns(self, eqns: Iterable[JaxprEqn]) -> Program:
        return dataclasses.replace(self, eqns=list(eqns))

    def renamed(self, names: dict[Var, Atom]) -> Program:
        """With other atoms read in place of some variables."""

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

        eqns = [eqn.replace(invars=read(eqn.invars)) for eqn in self.eqns]
        return Program(self.inputs, eqns, read(self.outputs), self.constants)

    def pruned(self, narrow: Callable[[JaxprEqn, set[Var]], JaxprEqn] = lambda eqn, _: eqn) -> Program:
        """Without dead equations. `narrow` may shrink a live one, given the variables that are live after it."""
        live, kept = set(variables(self.outputs)), []
        for eqn in reversed(self.eqns):
            if eqn.effects or not live.isdisjoint(eqn.outvars):
                kept.append(narrow(eqn, live))
                live.update(variables(kept[-1].invars))
        constants = {var: value for var, value in self.constants.items() if var in live}
        return Program(self.inputs, kept[::-1], self.outputs, constants)


def bodies(eqn: JaxprEqn) -> list[Program]:
    """The programs inside a loop, a conditional or a checkpoint."""
    params = [eqn.params[name] for name in BODY_PARAMS.get(eqn.primitive.name, ())]
    return [Program.of(body) for param in params for body in ([param] if compat.is_jaxpr(param) else param)]


def loop_constants(loop: JaxprEqn) -> range:
    """The positions of the operands that every step's body gets unchanged."""
    if loop.primitive.name == "scan":
        return range(compat.scan_counts(loop)[0])
    first = loop.params["cond_nconsts"]
    return range(first, first + loop.params["body_nconsts"])


def _types(atoms: Iterable[Atom]) -> list[tuple]:
    return [(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def carries(holder: JaxprEqn, body: Program) -> dict[Var, Atom]:
    """The inputs of a loop's body that are carried from step to step, each with its next value."""
    if holder.primitive.name == "scan":
        constants, count = compat.scan_counts(holder)
        return dict(zip(body.inputs[constants : constants + count], body.outputs, strict=False))
    if holder.primitive.name == "while" and _types(body.outputs) == _types(holder.outvars):
        return dict(zip(body.inputs[len(body.inputs) - len(body.outputs) :], body.outputs, strict=True))
    return {}


def with_constants(loop: JaxprEqn, constants: dict[Var, Atom], body: Program) -> JaxprEqn:
    """A loop with another body, which takes those of the `constants` that it reads in place of the old ones."""
    places, read = loop_constants(loop), {*free_variables(body.eqns), *variables(body.outputs)}
    passed = {var: atom for var, atom in constants.items() if var in read}
    jaxpr = Program([*passed, *body.inputs[len(places) :]], body.eqns, body.outputs, body.constants).to_jaxpr()
    loop = loop.replace(invars=[*loop.invars[: places.start], *passed.values(), *loop.invars[places.stop :]])
    if loop.primitive.name == "scan":
        return compat.with_scan_body(loop, jaxpr, len(passed), compat.scan_counts(loop)[1])
    return loop.replace(params=loop.params | {"body_jaxpr": jaxpr, "body_nconsts": len(passed)})


def passed_into(holder: JaxprEqn) -> list[Sequence[Atom]]:
    """For each of an equation's bodies, the operands that are its inputs, or that those begin as or are slices of."""
    if holder.primitive.name == "while":
        places = loop_constants(holder)
        return [[*holder.invars[: places.start], *holder.invars[places.stop :]], holder.invars[places.start :]]
    return [holder.invars[holder.primitive.name == "cond" :]] * len(bodies(holder))


def nested(program: Program) -> Iterator[Program]:
    """A program and all the bodies in it, at any depth."""
    yield program
    for eqn in program.eqns:
        for body in bodies(eqn):
            yield from nested(body)


def map_bodies(program: Program, change: Callable[[Program, JaxprEqn], Program]) -> Program:
    """Replaces each body one level down by `change(body, the equation that holds it)`."""

    def changed(param: Any, eqn: JaxprEqn) -> Any:
        if not compat.is_jaxpr(param):
            return tuple(changed(branch, eqn) for branch in param)
        before = Program.of(param)
        after = change(before, eqn)
        can_hold_constants = param is compat.closed(param) and eqn.primitive.name != "remat2"
        if after is before or (after.constants and not can_hold_constants):
            return param
        return compat.in_form_of(param, after.to_jaxpr())

    def visit(eqn: JaxprEqn) -> JaxprEqn:
        new = {name: changed(eqn.params[name], eqn) for name in BODY_PARAMS.get(eqn.primitive.name, ())}
        if all(param is eqn.params[name] for name, param in new.items()):
            return eqn
        gained = (jaxpr.effects & compat.INTERPRETER_EFFECTS for jaxpr in jaxprs_in_params(new))
        return eqn.replace(params=eqn.params | new, effects=frozenset(eqn.effects).union(*gained))

    return program.with_eqns(map(visit, program.eqns))


def as_text(jaxpr: Any) -> str:
    """Without the colour codes that `str` adds in a terminal or a notebook."""
    return jaxpr.pretty_print(use_color=False)


def evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    """Runs, or traces, a jaxpr with plain JAX."""
    whole = compat.closed(jaxpr)
    return jax.core.eval_jaxpr(whole.jaxpr, whole.consts, *args)


def call(jaxpr: Any, *args: Any) -> list[Any]:
    """Traces a jaxpr as one equation, which leaves those inside it as they are."""
    return primitives.closed_call_p.bind(*args, **primitives.closed_call_p.get_bind_params({"call_jaxpr": jaxpr}))


@contextlib.contextmanager
def allowing_types(avals: Iterable[Any]) -> Iterator[None]:
    """For tracing our own functions, whatever the user's rules of promotion. A 32-bit program may have wider parts."""
    is_wide = jax.config.jax_enable_x64 or any(aval.dtype in _WIDE_TYPES for aval in avals)
    with jax.enable_x64(is_wide), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def trace(function: Callable[..., Any], avals: Iterable[Any], results: Iterable[Any] = ()) -> Program:
    """A function as a low-level program. It may use the types of its arguments and `results`."""
    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
    with allowing_types([*specs, *results]):
        return Program.of(compat.low_level(jax.make_jaxpr(function)(*specs)))


def lowering_through(meaning: Callable[..., Any], multiple_results: bool) -> Callable[..., Any]:
    """The lowering rule of a primitive that a JAX function computes."""
    rule = mlir.lower_fun(meaning, multiple_results)

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        with allowing_types([*ctx.avals_in, *ctx.avals_out]):
            return rule(ctx, *args, **params)

    return lower


def trace_cached(function: Callable[..., Any], avals: tuple[Any, ...], *static: Any) -> Program:
    """`function(*arrays, *static)` as a program. For small functions that are needed again and again."""
    return _trace_under((jax.sharding.get_abstract_mesh(), jax.config.jax_enable_x64), function, avals, static)


@functools.lru_cache(4096)
def _trace_under(_settings: Any, function: Callable[..., Any], avals: tuple[Any, ...], static: tuple) -> Program:
    types = [item for item in static if isinstance(item, jax.core.ShapedArray)]
    return trace(lambda *arrays: function(*arrays, *static), avals, types)


def splice(piece: Program, operands: Sequence[Atom], results: Sequence[Var], origin: JaxprEqn | None) -> list[JaxprEqn]:
    """The equations of `piece`, reading `operands` and writing `results`, with the source line of any `origin`."""
    names, made, eqns = dict(zip(piece.inputs, operands, strict=True)), producers(piece.eqns), []
    source = origin and origins.unstamped(origin.source_info)
    if piece.constants:  # they come out of a call, which simplifying inlines
        names |= {var: Var(var.aval) for var in piece.constants}
        params = {"call_jaxpr": Program([], [], list(piece.constants), piece.constants).to_jaxpr()}
        eqns.append(
            new_jaxpr_eqn([], [names[var] for var in piece.constants], primitives.closed_call_p, params, no_effects)
        )
    for output, result in zip(piece.outputs, results, strict=True):
        if not isinstance(output, Literal) and output in made:
            names.setdefault(output, result)
    for eqn in piece.eqns:
        invars = [atom if isinstance(atom, Literal) else names[atom] for atom in eqn.invars]
        outvars = [names.setdefault(var, Var(var.aval)) for var in eqn.outvars]
        eqns.append(eqn.replace(invars=invars, outvars=outvars, source_info=source or eqn.source_info))
    for output, result in zip(piece.outputs, results, strict=True):
        value = output if isinstance(output, Literal) else names[output]
        if value is not result:  # it passes through, or is another result as well
            eqns.append(new_jaxpr_eqn([value], [result], jax.lax.copy_p, {}, no_effects))
    return eqns


def splice_call(function: Any, operands: Sequence[Atom], result: Var, origin: JaxprEqn, *static: Any) -> list[JaxprEqn]:
    """The equations of `result = function(*operands, *static)`."""
    return splice(trace_cached(function, tuple(atom.aval for atom in operands), *static), operands, [result], origin)


class Writer:
    """Collects the equations of a program that a pass is making, at the source line of an `origin`."""

    def __init__(self, origin: JaxprEqn) -> None:
        self.origin, self.eqns = origin, list[JaxprEqn]()

    def calls(self, function: Any, operands: Sequence[Atom], *static: Any) -> list[Var]:
        """The results of `function(*operands, *static)`."""
        piece = trace_cached(function, tuple(atom.aval for atom in operands), *static)
        results = [Var(atom.aval) for atom in piece.outputs]
        self.eqns += splice(piece, operands, results, self.origin)
        return results

    def call(self, function: Any, operands: Sequence[Atom], *static: Any) -> Var:
        return self.calls(function, operands, *static)[0]

    def assign(self, results: Sequence[Var], values: Sequence[Atom]) -> None:
        self.eqns += [
            new_jaxpr_eqn([a], [b], jax.lax.copy_p, {}, no_effects) for a, b in zip(values, results, strict=True)
        ]


def literal(value: Any, dtype: Any) -> Literal:
    scalar = np.asarray(value).astype(dtype)[()]
    return Literal(scalar, jax.core.ShapedArray((), scalar.dtype))


def retyped(atom: Atom, dims: Sequence[int] | None = None, dtype: Any = None) -> Var:
    """A new variable like another, but for its shape or type."""
    dtype, is_weak = (atom.aval.dtype, atom.aval.weak_type) if dtype is None else (np.dtype(dtype), False)
    return Var(jax.core.ShapedArray(atom.aval.shape if dims is None else tuple(dims), dtype, is_weak))
