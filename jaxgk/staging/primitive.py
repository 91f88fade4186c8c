"""The `optimized` primitive. It holds an untouched jaxpr, so transformations see the user's own mathematics."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from jaxgk.graph import compat
from jaxgk.graph.program import Program, evaluate
from jaxgk.options import Options

optimized_p = Primitive("optimized")
optimized_p.multiple_results = True
optimized_p.def_impl(lambda *args, jaxpr, **_: evaluate(jaxpr, *args))
optimized_p.to_lojax = lambda *args, jaxpr, **_: evaluate(jaxpr, *args)
compat.let_checkify_see_through(optimized_p, lambda jaxpr, **_: jaxpr)


@optimized_p.def_effectful_abstract_eval
def _types(*_: Any, jaxpr: Any, options: Options, **__: Any) -> tuple[list[Any], Any]:
    is_interpreted = options.interpret and options.target == "tpu"
    return jaxpr.out_avals, jaxpr.effects | compat.INTERPRETER_EFFECTS if is_interpreted else jaxpr.effects


def bind_traced(jaxpr: compat.Closed, options: Options, name: str) -> list[Any]:
    """Calls a jaxpr of no arguments as one `optimized` equation. Its constants become the operands."""
    program = Program.of(jaxpr)
    if not compat.has_only_arrays(list(program.constants), program.eqns):
        return evaluate(jaxpr)
    hoisted = Program(list(program.constants), program.eqns, program.outputs).to_jaxpr()
    return optimized_p.bind(*program.constants.values(), jaxpr=hoisted, options=options, name=name)


def staged(thunk: Callable[[], Any], options: Options, name: str) -> Any:
    """Calls a function of no arguments as one `optimized` equation."""
    jaxpr, structure = jax.make_jaxpr(thunk, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(structure), bind_traced(jaxpr, options, name))
