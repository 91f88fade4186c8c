"""Beyond one device. Inside a fully manual `shard_map` a program is one device's, and is rewritten as such."""

from collections.abc import Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.interpreters import mlir

from jaxgk import compat
from jaxgk.graph.inline import Inliner
from jaxgk.graph.program import BODY_PARAMS, Program, map_bodies, producers
from jaxgk.options import Options
from jaxgk.staging.primitive import optimized_p

collective_p = Primitive("collective")
collective_p.multiple_results = True
collective_p.def_effectful_abstract_eval(
    lambda *_, typed: (list(map(local, typed.jaxpr.out_avals)), typed.jaxpr.effects)
)


mlir.register_lowering(collective_p, lambda ctx, *args, typed: compat.lower_as(typed.jaxpr, ctx, *args))


class _Typed:
    """An equation with the types that it has on the mesh, hidden from whatever looks for sub-jaxprs."""

    def __init__(self, jaxpr: compat.Closed) -> None:
        self.jaxpr = jaxpr

    def __repr__(self) -> str:
        return self.jaxpr.eqns[0].primitive.name


def local(aval: Any) -> Any:
    return ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def uses_a_mesh(jaxpr: Any, known: dict[int, bool] | None = None) -> bool:
    """Whether any type has an explicit sharding, or any equation is a `shard_map`."""
    known = {} if known is None else known
    if id(jaxpr) not in known:
        avals = {var.aval for eqn in jaxpr.eqns for var in eqn.outvars}
        known[id(jaxpr)] = (
            any(isinstance(aval, ShapedArray) and aval.sharding.mesh.explicit_axes for aval in avals)
            or any(eqn.primitive.name == "shard_map" for eqn in jaxpr.eqns)
            or any(uses_a_mesh(body, known) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))
        )
    return known[id(jaxpr)]


def mentions_a_mesh(program: Program) -> bool:
    return any(not var.aval.sharding.mesh.empty for var in (*program.inputs, *producers(program.eqns)))


def _needs_its_types(eqn: JaxprEqn) -> bool:
    has_jaxpr = "update_jaxpr" not in eqn.params and any(True for _ in jaxprs_in_params(eqn.params))
    return eqn.primitive.name not in BODY_PARAMS and (has_jaxpr or compat.names_an_axis(eqn))


class _Localiser(Inliner):
    def variable(self, old: Var) -> Var:
        return Var(local(old.aval))

    def add(self, eqn: JaxprEqn, original: JaxprEqn) -> Sequence[Any]:
        if eqn.primitive.name == "pvary":
            return eqn.invars
        if _needs_its_types(eqn) and eqn.primitive.name != "optimized":
            inputs = [Var(atom.aval) for atom in original.invars]
            typed = Program(inputs, [original.replace(invars=inputs)], original.outvars).to_jaxpr()
            eqn = eqn.replace(primitive=collective_p, params={"typed": _Typed(typed)})
        return super().add(eqn, original)


def on_one_shard(program: Program, _: JaxprEqn | None = None) -> Program:
    """The program with types that say nothing of which values vary across the mesh, since passes do not keep that.

    Equations that need to know, such as collectives, keep their own types inside a `collective` equation.
    """
    return map_bodies(_Localiser().flattened(program, [Var(local(var.aval)) for var in program.inputs]), on_one_shard)


def into_shard_maps(program: Program, options: Options, name: str) -> Program:
    """Moves the rewrite into the body of each `shard_map`. What lies around them is JAX's to partition."""

    def visit(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name not in ("shard_map", "jit"):
            return eqn
        body = Program.of(eqn.params["jaxpr"])
        if eqn.primitive.name == "jit":
            body = into_shard_maps(body, options, name)
        elif compat.has_only_arrays(body.inputs, body.eqns):
            jaxpr, results = body.to_jaxpr(), [Var(atom.aval) for atom in body.outputs]
            params = {"jaxpr": jaxpr, "options": options, "name": name}
            ctx = body.eqns[-1].ctx if body.eqns else eqn.ctx
            staged = eqn.replace(
                invars=body.inputs,
                outvars=results,
                primitive=optimized_p,
                params=params,
                effects=jaxpr.effects,
                ctx=ctx,
            )
            body = Program(body.inputs, [staged], results)
        return eqn.replace(params=eqn.params | {"jaxpr": compat.in_form_of(eqn.params["jaxpr"], body.to_jaxpr())})

    if not compat.has_only_arrays([*program.constants, *program.inputs], program.eqns):
        return program
    return map_bodies(program.with_eqns(map(visit, program.eqns)), lambda body, _: into_shard_maps(body, options, name))
