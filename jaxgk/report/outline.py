"""A rewritten program as a list of steps and the edges between them, short enough to read."""

import dataclasses
from typing import Literal, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.kernel import Kernel, clear_p, is_kernel
from jaxgk.graph.program import Program, bodies, producers
from jaxgk.ops.atoms import nbytes, variables
from jaxgk.ops.table import VIEWS
from jaxgk.passes.memory.tile_loops import is_tile_loop
from jaxgk.report.tables import brief

MAX_STEPS = 120


class Edge(NamedTuple):
    source: int
    user: int
    bytes: int
    is_recomputed: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    kind: Literal["kernel", "xla", "loop"]
    name: str
    depth: int
    result: str = ""
    source: str = ""
    accumulators: int = 0
    recomputed: int = 0


def _largest(eqn: JaxprEqn) -> int:
    return max(map(nbytes, [*variables(eqn.invars), *eqn.outvars]), default=0)


def _name(eqn: JaxprEqn) -> str:
    name = "tile loop" if is_tile_loop(eqn) else eqn.primitive.name
    return f"{name}, {eqn.params['length']} steps" if eqn.primitive.name == "scan" else name


def _step(eqn: JaxprEqn, depth: int) -> Step:
    result = max(eqn.outvars, key=nbytes).aval.str_short(short_dtypes=True) if eqn.outvars else ""
    result += f" +{len(eqn.outvars) - 1}" * (len(eqn.outvars) > 1)
    if is_kernel(eqn):
        kernel = Kernel.of(eqn)
        kind: Literal["kernel", "xla"] = "xla" if kernel.backend == "xla" else "kernel"
        again = len(kernel.recomputed.intersection(producers(kernel.eqns)))
        name, line = f"{eqn.params['name']} ({len(kernel.eqns)})", compat.source_line(kernel.eqns[-1])
        name = f"{_name(kernel.eqns[-1])}: {name}" if is_tile_loop(kernel.eqns[-1]) else name
        return Step(kind, name, depth, result, brief([line]), len(kernel.accumulators), again)
    return Step("loop" if bodies(eqn) else "xla", _name(eqn), depth, result, brief([compat.source_line(eqn)]))


class Outline:
    """Views, and steps that touch nothing of `least` bytes, are left out, and edges pass through them."""

    def __init__(self, program: Program, least: int) -> None:
        self.least, self.steps, self.edges, self.has_hidden = least, list[Step](), list[Edge](), False
        self._bodies: dict[tuple, int] = {}
        self._add(program, 0, {})

    def _add(self, program: Program, depth: int, origins: dict[Var, frozenset[int]]) -> None:
        first_computed: dict[Var, int] = {}
        for eqn in program.eqns:
            sources = {s: nbytes(var) for var in variables(eqn.invars) for s in origins.get(var, ())}
            is_plumbing = eqn.primitive is clear_p or eqn.primitive.name in (*VIEWS, "after", "unfilled")
            if is_plumbing or _largest(eqn) < self.least:
                self.has_hidden |= not is_plumbing
                origins.update(dict.fromkeys(eqn.outvars, frozenset(sorted(sources)[-4:])))
                continue
            number = len(self.steps)
            self.steps.append(_step(eqn, depth))
            self.edges += [Edge(source, number, count) for source, count in sources.items()]
            origins.update(dict.fromkeys(eqn.outvars, frozenset({number})))
            for var in producers(Kernel.of(eqn).eqns) if is_kernel(eqn) else ():
                if var in Kernel.of(eqn).recomputed and var in first_computed:
                    self.edges.append(Edge(first_computed[var], number, 0, True))
                first_computed.setdefault(var, number)
            self._add_bodies(eqn, number)

    def _add_bodies(self, eqn: JaxprEqn, number: int) -> None:
        """A body like an earlier one, as in the layers of a network, is only referred to."""
        for body in bodies(eqn):
            steps = (_step(inner, 0) for inner in body.eqns if is_kernel(inner) or inner.primitive.name not in VIEWS)
            first = self._bodies.setdefault(tuple(sorted((step.name, step.result) for step in steps)), number)
            if first == number or len(bodies(eqn)) > 1:
                self._add(body, self.steps[number].depth + 1, {})
            else:
                name = f"{self.steps[number].name}, like {first + 1}"
                self.steps[number] = dataclasses.replace(self.steps[number], name=name)


def outline(program: Program) -> Outline:
    """With as little left out as gives at most `MAX_STEPS` steps, unless even the largest are more."""
    found = Outline(program, 64)
    while len(found.steps) > MAX_STEPS and (shorter := Outline(program, 2 * found.least)).steps:
        found = shorter
    return found
