"""Cuts each cluster into kernels of one sweep each, and decides which of them are worth generating."""

from collections import Counter
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.kernel import Kernel, is_kernel, pruned
from jaxgk.graph.program import Program, free_variables, needed_for, producers, variables
from jaxgk.ops.rules import VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.passes.fusion.profit import Profit
from jaxgk.planning import materialize, sweeps

# XLA folds these into what reads them, or reads through them at no cost.
_LAZY_VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "transpose", "iota")


def _in_results(program: Program) -> set[Var]:
    """The values whose buffers the program returns."""
    eqns = (inner for eqn in program.eqns for inner in (Kernel.of(eqn).eqns if is_kernel(eqn) else [eqn]))
    reshapes = producers(eqn for eqn in eqns if eqn.primitive.name in ("reshape", "squeeze"))
    return {*variables(program.outputs), *free_variables(needed_for(program.outputs, reshapes, lambda _: False))}


def _peeled(cluster: Kernel, returned: set[Var]) -> tuple[Kernel, list[JaxprEqn]]:
    """Moves the views at a cluster's edge out of it, so that it stores what they look at instead.

    A transpose that is `returned` stays, since nothing could read through it.
    """
    made, computed = producers(cluster.eqns), set[Var]()
    for eqn in cluster.eqns:
        source = eqn.invars[0] if eqn.invars and not isinstance(eqn.invars[0], Literal) else None
        if eqn.primitive.name not in VIEWS or source in computed:
            computed.update(eqn.outvars)
    outside = {var: eqn for var, eqn in made.items() if eqn.primitive.name in _LAZY_VIEWS or var not in computed}
    for var in returned.intersection(computed):
        if made[var].primitive.name == "transpose":
            del outside[var]
    views = needed_for(cluster.outputs, outside, lambda _: False)
    stored = [var for var in (*cluster.outputs, *free_variables(views)) if var in made and var not in outside]
    return cluster.only(list(dict.fromkeys(stored))), views


def _recompute(context: Context) -> materialize.Recompute:
    if context.options.has_thresholds:
        return "none"
    return "dense" if context.options.enable_csr_fusion is False else "all"


class _Piece(NamedTuple):
    sweep: sweeps.Sweep
    kernel: Kernel
    computed: list[Var]
    refusal: str | None  # of the back end
    is_shared: bool = False  # whether another piece computes some of the same values


def _planned(cluster: Kernel, context: Context, recompute: materialize.Recompute) -> list[_Piece]:
    plan = sweeps.plan(cluster.eqns, cluster.outputs, context.target, recompute)
    definer, order = plan.definer, {eqn.outvars[0]: number for number, eqn in enumerate(cluster.eqns)}

    def piece(sweep: sweeps.Sweep) -> _Piece:
        own = {definer.variables[definition.buffer] for definition in sweep.definitions}
        outputs = [definer.variables[buffer] for buffer in sweep.outputs]
        eqns = needed_for(outputs, definer.made, lambda var: definer.is_loaded(var) and var not in own)
        colliding = frozenset(definer.variables[d.buffer] for d in sweep.definitions if sweep.collides(d))
        scattered = {definition.buffer for definition in sweep.definitions if definition.start is not None}
        in_place = frozenset(
            (definer.variables[a], definer.variables[b])
            for a, b in sweep.overwritable()
            if context.target.name == "cpu" or b in scattered
        )
        kernel = Kernel(
            sorted(eqns, key=lambda eqn: order[eqn.outvars[0]]), outputs, colliding=colliding, in_place=in_place
        )
        computed = [eqn.outvars[0] for eqn in eqns if eqn.primitive.name not in VIEWS]
        return _Piece(sweep, kernel, computed, context.no_kernels or context.sweep_refusal(sweep))

    pieces = [piece(sweep) for sweep in plan.sweeps]
    copies = Counter(var for piece in pieces for var in piece.computed)
    return [piece._replace(is_shared=any(copies[var] > 1 for var in piece.computed)) for piece in pieces]


def _pieces(cluster: Kernel, context: Context, recompute: materialize.Recompute) -> list[_Piece]:
    key = "pieces", cluster.structure(), recompute
    if key not in context.plans:
        context.plans[key] = cluster.variables, _planned(cluster, context, recompute)
        return context.plans[key][1]
    theirs, pieces = context.plans[key]
    names = dict(zip(theirs, cluster.variables, strict=True))
    return [p._replace(kernel=cluster.like(p.kernel, names), computed=[names[v] for v in p.computed]) for p in pieces]


def _kernels(cluster: Kernel, context: Context, profit: Profit | None) -> list[Kernel]:
    if profit and context.target.name == "cpu" and (reason := profit.too_small(cluster.eqns)):
        return [cluster.replace(reason=reason, is_declined=True)]
    # Two back ends round differently, and every copy of a value must have the same bits.
    pieces = _pieces(cluster, context, _recompute(context))
    if len({piece.refusal is None for piece in pieces if piece.is_shared}) > 1:
        pieces = _pieces(cluster, context, "none")
    losses = [profit.no_gain(p.sweep, p.kernel, p.is_shared) if profit and not p.refusal else None for p in pieces]
    sharing_pays = any(piece.is_shared and not loss for piece, loss in zip(pieces, losses, strict=True))
    seen, kernels = set[Var](), []
    for piece, loss in zip(pieces, losses, strict=True):
        reason = piece.refusal or (None if piece.is_shared and sharing_pays else loss)
        is_declined = bool(profit and reason)
        recomputed = frozenset(() if is_declined else seen.intersection(piece.computed))
        backend = "xla" if reason else context.target.name
        kernels.append(
            piece.kernel.replace(backend=backend, reason=reason, is_declined=is_declined, recomputed=recomputed)
        )
        seen.update(piece.computed)
    return kernels


def split(program: Program, context: Context) -> Program:
    weighs_gain = context.options.backend == "auto" and not (context.no_kernels or context.options.has_thresholds)
    profit = Profit(program, context) if weighs_gain else None
    eqns: list[JaxprEqn] = []
    views: dict[Var, JaxprEqn] = {}
    returned = _in_results(program) if context.target.name == "cpu" else set()
    for eqn in program.eqns:
        rest = [eqn]
        if is_kernel(eqn):
            cluster = Kernel.of(eqn)
            # A view costs nothing to repeat, so each cluster gets its own copy of those that it reads.
            cluster = cluster.replace(eqns=[*needed_for(eqn.invars, views, lambda _: False), *cluster.eqns])
            cluster, rest = _peeled(cluster, returned)
            kernels = [kernel.equation() for kernel in (_kernels(cluster, context, profit) if cluster.eqns else [])]
            for kernel in kernels:
                reason = Kernel.of(kernel).reason
                log.debug(
                    "%s %s", kernel.params["name"], f"goes to XLA, since it {reason}" if reason else "is a kernel"
                )
            stored = producers(kernels)  # a view that is scattered into is stored as well
            rest = [
                view.replace(outvars=[Var(var.aval) if var in stored else var for var in view.outvars])
                for view in rest
                if views.keys().isdisjoint(view.outvars)
            ]
            eqns += kernels
        eqns += rest
        views.update(producers(e for e in rest if e.primitive.name in VIEWS and not context.refusal(e)))
    return pruned(program.with_eqns(eqns))
