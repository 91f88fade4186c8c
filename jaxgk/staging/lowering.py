"""The rewrite, at the one time when the platform and the number of devices are known."""

import functools
from typing import Any

from jax.interpreters import mlir

from jaxgk.backends import dispatch
from jaxgk.ir import targets
from jaxgk.ir.kernel import Kernel, is_kernel
from jaxgk.ir.program import Program, evaluate, nested
from jaxgk.options import Options
from jaxgk.passes import pipeline
from jaxgk.passes.context import Context
from jaxgk.staging.primitive import optimized_p


def context_for(options: Options, target: targets.Target) -> Context:
    no_kernels = 'is run by XLA because backend="xla"' if options.backend == "xla" else dispatch.refusal(target.name)
    return Context(options, target, no_kernels)


def _target(module: Any) -> targets.Target | None:
    """None if the program must go to XLA as it is."""
    # An export must run without jaxgk, and a kernel over a sharded axis would make XLA gather it.
    is_one_device = getattr(module.axis_context, "num_devices", None) == 1
    if module.lowering_parameters.for_export or len(module.platforms) != 1 or not is_one_device:
        return None
    return targets.of_platform(module.platforms[0])


def _changes_anything(program: Program, context: Context) -> bool:
    kernels = (Kernel.of(eqn) for body in nested(program) for eqn in body.eqns if is_kernel(eqn))
    return any(kernel.reason == context.no_kernels for kernel in kernels)


def _lower(ctx: Any, *args: Any, jaxpr: Any, options: Options, name: str) -> Any:
    if target := _target(ctx.module_context):
        context = context_for(options, target)
        program = pipeline.run(Program.of(jaxpr), context, name)[-1]
        if _changes_anything(program, context):
            jaxpr = dispatch.expand(program).to_jaxpr()
    return mlir.lower_fun(functools.partial(evaluate, jaxpr), multiple_results=True)(ctx, *args)


mlir.register_lowering(optimized_p, _lower)
