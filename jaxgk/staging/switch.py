"""The switch that sends every compilation through jaxgk, at the point where JAX lowers a whole program."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax.extend import core
from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.program import Program
from jaxgk.ops.table import INDEXED, VIEWS
from jaxgk.options import Options
from jaxgk.planning import work
from jaxgk.planning.targets import cpu
from jaxgk.staging.primitive import optimized_p
from jaxgk.staging.site import enabled


def _steps(jaxpr: Any, seen: set[int]) -> Iterator[JaxprEqn]:
    """The equations that compute, in calls too."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in {*compat.CALLS, *VIEWS, "convert_element_type"}:
            yield eqn
        for inner in (inner for inner in core.jaxprs_in_params(eqn.params) if id(inner) not in seen):
            seen.add(id(inner))
            yield from _steps(inner, seen) if eqn.primitive.name not in INDEXED else ()


def _is_trivial(jaxpr: Any, options: Options) -> bool:
    """Whether planning would take longer than it could ever save, as for an eager operation."""
    names = [eqn.primitive.name for eqn in _steps(jaxpr, set())]
    if options.memory_limit is not None or options.backend == "kernels":
        return not names
    if len(names) <= 1 and INDEXED.issuperset(names):
        return True
    return "while" not in names and work.of_jaxpr(jaxpr, cpu()) < cpu().launch / work.SCALAR_IN_XLA


def _as_one_equation(name: str, whole: compat.Closed) -> compat.Closed:
    options, program = enabled.value, Program.of(whole)
    operands = [*program.constants, *program.inputs]
    if options is None or not compat.has_only_arrays(operands, program.eqns) or _is_trivial(whole.jaxpr, options):
        return whole
    inner = Program(operands, program.eqns, program.outputs).to_jaxpr()
    results, params = [Var(atom.aval) for atom in program.outputs], {"jaxpr": inner, "options": options, "name": name}
    eqn = core.new_jaxpr_eqn(operands, results, optimized_p, params, inner.effects)
    return Program(program.inputs, [eqn], results, program.constants).to_jaxpr()


def turn(options: Options | None) -> contextlib.ExitStack:
    """Sets the switch for all threads. Closing the result sets it back."""
    back = contextlib.ExitStack()
    back.callback(turn, enabled.get_global())
    enabled.set_global(options)
    compat.before_lowering(_as_one_equation if options else None)
    return back
