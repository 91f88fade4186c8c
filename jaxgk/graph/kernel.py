"""The equations that passes add to a program. Each has a meaning under plain JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var, new_jaxpr_eqn, no_effects
from jax.interpreters import ad, batching, mlir

from jaxgk.graph import compat
from jaxgk.graph.program import Program, evaluate, fingerprint, free_variables, needed_for, producers, splice_call
from jaxgk.ops.accumulations import SCATTERS
from jaxgk.ops.rules import VIEWS


def _effects(params: dict[str, Any]) -> Any:
    return params["jaxpr"].effects if "jaxpr" in params else no_effects


def _define(name: str, meaning: Any, types: Any, multiple_results: bool = True) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(meaning)
    primitive.def_effectful_abstract_eval(lambda *avals, **params: (types(*avals, **params), _effects(params)))
    mlir.register_lowering(primitive, mlir.lower_fun(meaning, multiple_results))
    return primitive


kernel_p = _define("kernel", lambda *args, jaxpr, **_: evaluate(jaxpr, *args), lambda *_, jaxpr, **__: jaxpr.out_avals)
clear_p = _define(
    "clear",
    lambda *, buffers: [lax.full(aval.shape, fill, aval.dtype) for aval, fill in buffers],
    lambda *, buffers: [aval for aval, _ in buffers],
)
keep_p = _define("keep", lax.optimization_barrier, lambda aval: aval, multiple_results=False)
ad.deflinear2(keep_p, lambda cotangent, _: [keep_p.bind(cotangent)])
batching.defvectorized(keep_p)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel equation, opened. Inside it, operands and results go by the same variables as outside."""

    eqns: Sequence[JaxprEqn]
    outputs: Sequence[Var]
    backend: str = "xla"
    reason: str | None = None  # why it is not a generated kernel
    is_declined: bool = False  # whether XLA is to have its equations as they were, with nothing enforced
    is_product: bool = False  # whether it is one full matrix product or convolution, and not a sweep
    colliding: frozenset[Var] = frozenset()  # the results that several tasks write
    in_place: frozenset[tuple[Var, Var]] = frozenset()  # the operands whose buffers could become which results
    recomputed: frozenset[Var] = frozenset()  # the values that an earlier kernel computes too
    accumulators: tuple[tuple[Var, Var, Any], ...] = ()  # an operand, the result that it becomes, and its fill

    @staticmethod
    def of(eqn: JaxprEqn) -> Kernel:
        return eqn.params["plan"].kernel

    @property
    def inputs(self) -> list[Var]:
        return free_variables(self.eqns)

    @property
    def primitives(self) -> list[str]:
        return [eqn.primitive.name for eqn in self.eqns]

    @property
    def variables(self) -> list[Var]:
        """In an order that is the same for kernels of the same structure."""
        return [*self.inputs, *producers(self.eqns)]

    def like(self, model: Kernel, names: dict[Var, Var]) -> Kernel:
        """The part of this kernel that `model` is of another, given ours for each of that one's variables."""
        made = producers(self.eqns)
        return model.replace(
            eqns=[made[names[eqn.outvars[0]]] for eqn in model.eqns],
            outputs=[names[var] for var in model.outputs],
            colliding=frozenset(names[var] for var in model.colliding),
            in_place=frozenset((names[a], names[b]) for a, b in model.in_place),
        )

    def structure(self) -> Hashable:
        """Equal for kernels that do the same to their operands."""
        numbers = {var: number for number, var in enumerate(self.variables)}
        eqns = tuple((*fingerprint(eqn, numbers.__getitem__), *(var.aval for var in eqn.outvars)) for eqn in self.eqns)
        accumulators = tuple((numbers[a], numbers[b], repr(fill)) for a, b, fill in self.accumulators)
        return (
            self.backend,
            self.is_product,
            eqns,
            tuple(v.aval for v in self.inputs),
            tuple(map(numbers.get, self.outputs)),
            accumulators,
        )

    def replace(self, **changes: Any) -> Kernel:
        return dataclasses.replace(self, **changes)

    def only(self, outputs: Sequence[Var]) -> Kernel:
        """What is needed for some of the results."""
        return self.replace(eqns=Program([], self.eqns, outputs).pruned().eqns, outputs=outputs)

    def equation(self) -> JaxprEqn:
        inputs, names = self.inputs, list(dict.fromkeys(self.primitives))
        names = [name for name in names if name not in VIEWS and name != "dynamic_slice"] or names
        name = "_".join(names if len(names) <= 5 else [*names[:2], "etc", *names[-2:]]).replace("-", "_")
        aliases = tuple((inputs.index(operand), self.outputs.index(result)) for operand, result, _ in self.accumulators)
        params = {"jaxpr": compat.make_jaxpr({}, inputs, self.outputs, self.eqns), "name": name, "plan": _Plan(self)}
        params |= {"accumulators": aliases} if aliases else {}
        last = max(
            reversed(self.eqns), key=lambda eqn: len(eqn.source_info.name_stack)
        )  # the most telling in a profile
        return new_jaxpr_eqn(inputs, list(self.outputs), kernel_p, params, no_effects, last.source_info, last.ctx)

    def clearing_its_own(self) -> Kernel:
        """The same kernel without its cleared operands, for a back end that starts each accumulator itself."""
        eqns = list(self.eqns)
        for operand, result, fill in self.accumulators:
            made = producers(eqns)
            if fill is None:
                continue
            if made[result].primitive.name in SCATTERS:
                eqns[:0] = splice_call(_filled, [], operand, made[result], operand.aval, repr(fill), fill)
            else:
                reduction = made[made[result].invars[1]]
                eqns = [e.replace(outvars=[result]) if e is reduction else e for e in eqns if e is not made[result]]
        return self.replace(eqns=eqns, accumulators=())

    def sources_of(self, values: Sequence[Var]) -> list[Var]:
        """The operands that some values are computed from."""
        return free_variables(needed_for(values, producers(self.eqns), lambda _: False))


class _Plan:
    """Carries the opened kernel in its equation, and prints as its back end."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __repr__(self) -> str:
        return self.kernel.backend


def _filled(aval: Any, _spelling: str, fill: Any) -> jax.Array:
    """The spelling keeps 0.0 and -0.0 apart in the cache."""
    return lax.broadcast_in_dim_p.bind(aval.dtype.type(fill), shape=aval.shape, broadcast_dimensions=(), sharding=None)


def is_kernel(eqn: JaxprEqn) -> bool:
    return eqn.primitive is kernel_p


def maker(var: Var, eqn: JaxprEqn) -> JaxprEqn:
    """The equation of the user's that computes a variable of `eqn`, which may be a kernel."""
    return producers(Kernel.of(eqn).eqns)[var] if is_kernel(eqn) else eqn


def clear(buffers: Sequence[tuple[Var, Any]], origin: JaxprEqn) -> JaxprEqn:
    """One equation that fills each buffer with its value."""
    params = {"buffers": tuple((var.aval, fill) for var, fill in buffers)}
    return new_jaxpr_eqn([], [var for var, _ in buffers], clear_p, params, no_effects, origin.source_info, origin.ctx)


def pruned(program: Program) -> Program:
    """Without dead equations, and without the dead results of kernels."""

    def narrow(eqn: JaxprEqn, live: set[Var]) -> JaxprEqn:
        if not is_kernel(eqn) or live.issuperset(eqn.outvars):
            return eqn
        return Kernel.of(eqn).only([var for var in eqn.outvars if var in live]).equation()

    return program.pruned(narrow)
