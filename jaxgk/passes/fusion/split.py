"""Cuts each cluster into kernels of one sweep each, and decides which of them are worth generating."""

from collections import Counter
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.kernel import Kernel, contents, is_kernel, is_straight, pruned
from jaxgk.graph.program import Program, free_variables, needed_for, producers
from jaxgk.loops.plan import Plan, Sweep
from jaxgk.ops.atoms import variables
from jaxgk.ops.table import LAZY_IN_XLA, RESHAPES, VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.planning import materialize, matmul, partition, sweeps
from jaxgk.planning.profit import Profit
from jaxgk.planning.statements import Definer


def _in_results(program: Program) -> set[Var]:
    """The values whose buffers the program returns."""
    eqns = (inner for eqn in program.eqns for inner in contents(eqn))
    reshapes = producers(eqn for eqn in eqns if eqn.primitive.name in RESHAPES)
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
    outside = {var: eqn for var, eqn in made.items() if eqn.primitive.name in LAZY_IN_XLA or var not in computed}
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


def _with_plan(kernel: Kernel, sweep: Sweep, definer: Definer, context: Context) -> Kernel:
    reason = context.no_kernels or context.sweep_refusal(sweep)
    if reason:
        return kernel.replace(reason=reason)
    plan = Plan(sweep, 1 if sweep.colliding else partition.sharing(sweep, context.target).tasks)
    buffers = {definer.variables[buffer]: buffer for buffer in (*sweep.inputs, *sweep.outputs)}
    planned = kernel.replace(backend=context.target.name, plan=plan, buffers=buffers)
    key = "kernel", sweep.count, len(sweep.colliding), context.target
    return context.planned_once(kernel, key, lambda: [planned])[0]


def _planned(cluster: Kernel, context: Context, recompute: materialize.Recompute, split: Sequence[Var]) -> list[Kernel]:
    found, definer = sweeps.plan(cluster.eqns, cluster.outputs, context.target, recompute, split)
    order = {eqn.outvars[0]: number for number, eqn in enumerate(cluster.eqns)}

    def piece(sweep: Sweep) -> Kernel:
        own, outputs = ({definer.variables[b]: None for b in buffers} for buffers in (sweep.writes, sweep.outputs))
        eqns = needed_for(outputs, definer.made, lambda var: definer.is_loaded(var) and var not in own)
        kernel = Kernel(sorted(eqns, key=lambda eqn: order[eqn.outvars[0]]), list(outputs))
        return _with_plan(kernel, sweep, definer, context)

    return [piece(sweep) for sweep in found if sweep.outputs]


def _computed(kernel: Kernel) -> list[Var]:
    return [eqn.outvars[0] for eqn in kernel.eqns if eqn.primitive.name not in VIEWS]


def generated(
    cluster: Kernel, context: Context, recompute: materialize.Recompute = "all", split: Sequence[Var] = ()
) -> list[Kernel]:
    """A cluster as kernels of one sweep each, with a plan wherever the back end takes it."""
    key = "cluster", recompute, tuple(map(cluster.outputs.index, split)), context.target
    parts = context.planned_once(cluster, key, lambda: _planned(cluster, context, recompute, split))
    seen, kernels = set(cluster.recomputed), []
    # What passes between the pieces gets a new name, as another kernel may store its own copy of it.
    passed = {var for part in parts for var in part.outputs}.difference(cluster.outputs)
    fresh = {var: Var(var.aval) for var in passed}
    seen.update(fresh[var] for var in passed & seen)
    for kernel in (part.renamed(fresh) for part in parts):
        kernels.append(kernel.replace(recomputed=frozenset(seen.intersection(_computed(kernel)))))
        seen.update(_computed(kernel))
    return kernels


def planned_again(program: Program, context: Context) -> Program:
    """Without dead code, and with a new plan for each generated kernel whose equations have changed."""
    eqns = []
    for eqn in pruned(program).eqns:
        kernel = Kernel.of(eqn) if is_kernel(eqn) else None
        if kernel is None or kernel.plan or kernel.backend == "xla":
            eqns.append(eqn)
        else:
            parts = [product_kernel(kernel, context)] if kernel.is_product else generated(kernel, context)
            eqns += [part.equation() for part in parts if part]
    return program.with_eqns(eqns)


def product_kernel(kernel: Kernel, context: Context) -> Kernel | None:
    """With its plan, unless a result is not a map over the product's elements."""

    def plan() -> list[Kernel]:
        if not (found := matmul.of(kernel.eqns, kernel.outputs)):
            return []
        buffers = {var: found[1].buffer(var) for var in (*kernel.inputs, *kernel.outputs)}
        return [kernel.replace(backend=context.target.name, plan=Plan(found[0]), buffers=buffers)]

    parts = context.planned_once(kernel, "product", plan)
    return parts[0].replace(recomputed=kernel.recomputed) if parts else None


def _kernels(cluster: Kernel, context: Context, profit: Profit | None) -> list[Kernel]:
    if profit and context.target.outruns_xla and (reason := profit.too_small(cluster.eqns)):
        return [cluster.replace(reason=reason, is_declined=True)]
    kernels = generated(cluster, context, _recompute(context))
    if profit is None:
        return kernels
    copies = Counter(var for kernel in kernels for var in _computed(kernel))
    weighed = []
    for kernel in kernels:
        shares_work = any(copies[var] > 1 for var in _computed(kernel))
        reason = kernel.reason or profit.no_gain(kernel, shares_work)
        weighed.append(kernel.replace(backend="xla", plan=None, reason=reason, is_declined=True) if reason else kernel)
    return weighed


def split(program: Program, context: Context) -> Program:
    weighs_gain = context.options.backend == "auto" and not (context.no_kernels or context.options.has_thresholds)
    profit = (
        Profit(program, context.holder, context.call_cost, context.target, context.refusal) if weighs_gain else None
    )
    eqns: list[JaxprEqn] = []
    views: dict[Var, JaxprEqn] = {}
    returned = _in_results(program) if context.target.outruns_xla else set()
    for eqn in program.eqns:
        rest = [eqn]
        if is_straight(eqn):
            cluster = Kernel.of(eqn)
            # A view costs nothing to repeat, so each cluster gets its own copy of those that it reads.
            cluster = Kernel([*needed_for(eqn.invars, views, lambda _: False), *cluster.eqns], cluster.outputs)
            cluster, rest = _peeled(cluster, returned)
            kernels = [kernel.equation() for kernel in (_kernels(cluster, context, profit) if cluster.eqns else [])]
            for kernel in kernels:
                reason = Kernel.of(kernel).reason
                log.debug(
                    "%s %s", kernel.params["name"], f"goes to XLA, since it {reason}" if reason else "is a kernel"
                )
            rest = [view for view in rest if views.keys().isdisjoint(view.outvars)]
            eqns += kernels
        eqns += rest
        views.update(producers(e for e in rest if e.primitive.name in VIEWS and not context.refusal(e)))
    return planned_again(program.with_eqns(eqns), context)
