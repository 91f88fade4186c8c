"""Calls that only group equations, and programs with those flattened."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk import compat
from jaxgk.graph.program import Program, trace_cached
from jaxgk.ops.atoms import Atom


def _low(jaxpr: Any) -> Program:
    """JAX leaves the high-level primitives in some calls until it lowers them."""
    return Program.of(compat.low_level(compat.closed(jaxpr)))


def callee(eqn: JaxprEqn) -> Program | None:
    """The body of such a call. A checkpoint that a gradient has gone through does more, as does a jit that shards."""
    name, params = eqn.primitive.name, eqn.params
    if name == "custom_linear_solve":  # its other jaxprs only serve derivatives
        body, counts = _low(params["jaxprs"].solve), params["const_lengths"]
        unused = [Var(atom.aval) for atom in eqn.invars[: sum(counts)]]
        first = counts.matvec + counts.vecmat
        inputs = [
            *unused[:first],
            *body.inputs[: counts.solve],
            *unused[first + counts.solve :],
            *body.inputs[counts.solve :],
        ]
        return (
            Program(inputs, body.eqns, body.outputs, body.constants)
            if compat.has_only_arrays(inputs, body.eqns)
            else None
        )
    shardings = (*params["in_shardings"], *params["out_shardings"]) if name == "jit" else ()
    is_call = name in compat.CALLS or name == "kernel" or (name == "remat2" and not params["differentiated"])
    if not is_call or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return None
    body = _low(params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"])
    return body if compat.has_only_arrays([*body.constants, *body.inputs], body.eqns) else None


def is_identity(eqn: JaxprEqn) -> bool:
    """Whether an equation only mattered to transformations, which are over by the time of lowering."""
    return eqn.primitive.name in ("stop_gradient", "copy", "name", "stage") and len(eqn.invars) == 1


class Inliner:
    """Copies programs into one list of equations, with fresh variables. Subclasses change what they add."""

    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self.constants: dict[Var, Any] = {}
        self._by_value: dict[int, Var] = {}

    def variable(self, old: Var) -> Var:
        return Var(old.aval)

    def add(self, eqn: JaxprEqn, original: JaxprEqn) -> Sequence[Atom]:
        """Takes the copy of an equation that is not a call, and returns its results."""
        self.eqns.append(eqn)
        return eqn.outvars

    def inline(
        self, program: Program, operands: Sequence[Atom], call: JaxprEqn | None = None, has_lines: bool = False
    ) -> list[Atom]:
        """Adds a program's equations in the scope of any `call`, and with its source line unless they have lines."""
        names: dict[Var, Atom] = dict(zip(program.inputs, operands, strict=True))
        for var, value in program.constants.items():
            names[var] = self._by_value.setdefault(id(value), self.variable(var))
            self.constants[names[var]] = value
        for eqn in program.eqns:
            invars = [atom if isinstance(atom, Literal) else names[atom] for atom in eqn.invars]
            source = eqn.source_info
            if call is not None:
                scope = call.source_info.name_stack + source.name_stack
                source = (source if has_lines else call.source_info).replace(name_stack=scope)
            copy = eqn.replace(invars=invars, outvars=[self.variable(var) for var in eqn.outvars], source_info=source)
            if body := callee(eqn):
                # JAX traces its own functions once, so their equations carry the line of whoever called first.
                results: Sequence[Atom] = self.inline(
                    body, invars, copy, (call is None or has_lines) and not compat.is_jax_own(eqn)
                )
            else:
                results = self.add(copy, eqn)
            names.update(zip(eqn.outvars, results, strict=True))
        return [atom if isinstance(atom, Literal) else names[atom] for atom in program.outputs]

    def call(self, function: Any, operands: Sequence[Atom], *static: Any, origin: JaxprEqn | None = None) -> Atom:
        """Adds `function(*operands, *static)`, at the source line of any `origin`."""
        piece = trace_cached(function, tuple(atom.aval for atom in operands), *static)
        return self.inline(piece, operands, origin)[0]

    def flattened(self, program: Program, inputs: Sequence[Var] | None = None) -> Program:
        inputs = program.inputs if inputs is None else inputs
        outputs = self.inline(program, inputs)
        return Program(inputs, self.eqns, outputs, self.constants).pruned()
