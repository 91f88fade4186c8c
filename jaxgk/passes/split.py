"""Cuts each cluster into kernels of one sweep each, and decides which of them are worth generating."""

from collections import Counter

from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.ir import storage, sweeps
from jaxgk.ir.kernel import Kernel, is_kernel, pruned
from jaxgk.ir.program import Program, free_variables, needed_for, producers
from jaxgk.ir.rules import VIEWS
from jaxgk.passes.context import Context
from jaxgk.passes.gain import Judge

# XLA folds these into what reads them, or reads through them at no cost.
_LAZY_VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "transpose", "iota")


def _peeled(cluster: Kernel) -> tuple[Kernel, list[JaxprEqn]]:
    """Moves the views at a cluster's edge out of it, so that it stores what they look at instead."""
    made, computed = producers(cluster.eqns), set[Var]()
    for eqn in cluster.eqns:
        source = eqn.invars[0] if eqn.invars and not isinstance(eqn.invars[0], Literal) else None
        if eqn.primitive.name not in VIEWS or source in computed:
            computed.update(eqn.outvars)
    outside = {var: eqn for var, eqn in made.items() if eqn.primitive.name in _LAZY_VIEWS or var not in computed}
    views = needed_for(cluster.outputs, outside, lambda _: False)
    stored = [var for var in (*cluster.outputs, *free_variables(views)) if var in made and var not in outside]
    return cluster.only(list(dict.fromkeys(stored))), views


def _recompute(context: Context) -> storage.Recompute:
    if context.options.has_thresholds:
        return "none"
    return "dense" if context.options.enable_csr_fusion is False else "all"


def _kernels(cluster: Kernel, context: Context, judge: Judge | None) -> list[Kernel]:
    if judge and (reason := judge.too_small(cluster.eqns)):
        return [cluster.replace(reason=reason)]
    plan = sweeps.plan(cluster.eqns, cluster.outputs, context.target, _recompute(context))
    definer, order = plan.definer, {eqn.outvars[0]: number for number, eqn in enumerate(cluster.eqns)}
    pieces = []
    for sweep in plan.sweeps:
        own = {definer.variables[definition.buffer] for definition in sweep.definitions}
        outputs = [definer.variables[buffer] for buffer in sweep.outputs]
        eqns = needed_for(outputs, definer.made, lambda var, own=own: definer.is_loaded(var) and var not in own)  # type: ignore[misc]
        pieces.append((sweep, sorted(eqns, key=lambda eqn: order[eqn.outvars[0]]), outputs))
    computed = [[eqn.outvars[0] for eqn in eqns if eqn.primitive.name not in VIEWS] for _, eqns, _ in pieces]
    copies, seen, kernels = Counter(var for values in computed for var in values), set[Var](), []
    for (sweep, eqns, outputs), values in zip(pieces, computed, strict=True):
        # Two back ends round differently, and every copy of a value must have the same bits.
        is_shared = any(copies[var] > 1 for var in values)
        reason = context.no_kernels or (judge.no_gain(sweep, eqns, outputs) if judge and not is_shared else None)
        colliding = frozenset(definer.variables[d.buffer] for d in sweep.definitions if sweep.collides(d))
        backend = "xla" if reason else context.target.name
        kernels.append(Kernel(eqns, outputs, backend, reason, colliding, frozenset(seen.intersection(values))))
        seen.update(values)
    return kernels


def split(program: Program, context: Context) -> Program:
    weighs_gain = context.options.backend == "auto" and not (context.no_kernels or context.options.has_thresholds)
    judge = Judge(program, context) if weighs_gain else None
    eqns: list[JaxprEqn] = []
    views: dict[Var, JaxprEqn] = {}
    for eqn in program.eqns:
        rest = [eqn]
        if is_kernel(eqn):
            cluster = Kernel.of(eqn)
            # A view costs nothing to repeat, so each cluster gets its own copy of those that it reads.
            cluster = cluster.replace(eqns=[*needed_for(eqn.invars, views, lambda _: False), *cluster.eqns])
            cluster, rest = _peeled(cluster)
            rest = [view for view in rest if view.outvars[0] not in views]
            eqns += [kernel.equation() for kernel in (_kernels(cluster, context, judge) if cluster.eqns else [])]
        eqns += rest
        views.update(producers(e for e in rest if e.primitive.name in VIEWS and not context.refusal(e)))
    return pruned(program.with_eqns(eqns))
