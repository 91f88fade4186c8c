"""`jaxgk.explain`: what the passes do to a function, and why, without running it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxgk import api, options
from jaxgk.graph import compat, liveness
from jaxgk.graph.kernel import Kernel, is_kernel, maker
from jaxgk.graph.program import BODY_PARAMS, Program, nbytes, nested, producers
from jaxgk.ops.rules import VIEWS
from jaxgk.passes import pipeline
from jaxgk.passes.context import Context
from jaxgk.passes.fusion import matmul
from jaxgk.planning import work
from jaxgk.planning.matmul import PRODUCTS
from jaxgk.report.explanation import Explanation, KernelReport, LeftToXla, ValueReport
from jaxgk.staging import explicit, shards
from jaxgk.staging.lowering import context_for

LARGEST_BUFFERS = 5


def _kernel_report(eqn: JaxprEqn) -> KernelReport:
    kernel = Kernel.of(eqn)
    lines = list(dict.fromkeys(filter(None, map(compat.source_line, kernel.eqns))))
    return KernelReport(
        eqn.params["name"], kernel.backend, kernel.primitives, bool(kernel.accumulators), lines, kernel.reason
    )


def _value_report(var: Any, eqn: JaxprEqn) -> ValueReport:
    kernel, source = eqn.params["name"] if is_kernel(eqn) else None, maker(var, eqn)
    return ValueReport(source.primitive.name, var.aval.str_short(), nbytes(var), compat.source_line(source), kernel)


def _reason(eqn: JaxprEqn, context: Context) -> str | None:
    name = eqn.primitive.name
    if is_kernel(eqn):
        return Kernel.of(eqn).reason
    if name in ("clear", "unfilled") or name in BODY_PARAMS:
        return None
    if name == "copy":
        return "gives a scatter an accumulator of its own"
    if name in PRODUCTS:
        return matmul.refusal(eqn, context)
    return context.refusal(eqn) or ("only rearranges elements" if name in VIEWS else "has nothing to fuse with")


def _untouched(name: str, program: Program, context: Context, reason: str) -> Explanation:
    jaxpr = program.to_jaxpr()
    return Explanation(name, context.target.name, jaxpr, jaxpr, [], [], 0, 0, [], [LeftToXla(name, reason, None)])


def _per_shard(program: Program) -> Iterator[Program]:
    for eqn in (eqn for body in nested(program) for eqn in body.eqns if eqn.primitive.name in ("shard_map", "jit")):
        body = Program.of(eqn.params["jaxpr"])
        yield from _per_shard(body) if eqn.primitive.name == "jit" else [shards.on_one_shard(body)]


def _is_spread(leaf: Any) -> bool:
    return getattr(getattr(leaf, "sharding", None), "num_devices", 1) > 1


def _explanation(name: str, written: Program, context: Context) -> Explanation:
    if not compat.has_only_arrays([*written.constants, *written.inputs], written.eqns):
        return _untouched(name, written, context, "uses refs, tokens or symbolic shapes")
    simplified, *_, program = pipeline.run(written, context, name)
    kernels, recomputed, left, buffers = [], [], [], []
    for body in nested(program):
        buffers += [(nbytes(span.var), span) for span in liveness.temporaries(body)]
        for eqn in body.eqns:
            if is_kernel(eqn):
                kernels.append(_kernel_report(eqn))
                again = (var for var in producers(Kernel.of(eqn).eqns) if var in Kernel.of(eqn).recomputed)
                recomputed += [_value_report(var, eqn) for var in again]
            if reason := _reason(eqn, context):
                what = eqn.params["name"] if is_kernel(eqn) else eqn.primitive.name
                left.append(LeftToXla(what, reason, compat.source_line(eqn)))
    largest = [_value_report(s.var, s.eqn) for _, s in sorted(buffers, key=lambda entry: -entry[0])[:LARGEST_BUFFERS]]
    before = liveness.peak(simplified)
    return Explanation(
        name,
        context.target.name,
        simplified.to_jaxpr(),
        program.to_jaxpr(),
        kernels,
        recomputed,
        before,
        liveness.peak(program),
        largest,
        left,
    )


def explain(function: Callable[..., Any], /, **keywords: Any) -> Callable[..., Explanation]:
    """Reports what `jaxgk.optimize` does to a function. Nothing runs, and no such device is needed.

    >>> import jax, jaxgk
    >>> report = jaxgk.explain(lambda x: (x * x).sum(0), target="gpu")(jax.ShapeDtypeStruct((4096, 512), "float32"))
    >>> [(kernel.name, kernel.atomic) for kernel in report.kernels]
    [('mul_reduce_sum_add', True)]

    Args:
        function: The function to explain.
        **keywords: Those of `jaxgk.optimize`. `target` is "cpu", "gpu" or "tpu", by default JAX's platform.

    Returns:
        A function from arguments, which may be `jax.ShapeDtypeStruct`s, to an `Explanation`.
    """
    api.check_function("explain", function)
    ours, for_jit = options.parse(keywords)

    def report(*args: Any, **kwargs: Any) -> Explanation:
        traced = jax.jit(function, **for_jit).trace(*args, **kwargs)
        written = Program.of(traced.lojax.jaxpr)
        donated = itertools.compress(written.inputs, (info.donated for info in jax.tree.leaves(traced.args_info)))
        context = context_for(ours, ours.target or jax.default_backend())
        name = api.name_of(function)
        if not (shards.uses_a_mesh(written) or any(map(_is_spread, jax.tree.leaves((args, kwargs))))):
            return _explanation(name, written, dataclasses.replace(context, donated=frozenset(donated)))
        if body := max(_per_shard(explicit.with_shard_maps(written)), key=work.of_jaxpr, default=None):
            return _explanation(f"{name}, one shard of its largest shard_map,", body, context)
        return _untouched(
            name, written, context, "is partitioned by XLA. Wrap it in jax.shard_map to optimize each shard"
        )

    return report
