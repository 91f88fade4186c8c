"""The rewrite, at the one time when the platform and the number of devices are known."""

import dataclasses
import functools
import os
import re
from typing import Any

from jax.interpreters import mlir

from jaxgk.backends import dispatch
from jaxgk.ir import targets
from jaxgk.ir.program import Program, evaluate
from jaxgk.options import DETERMINISM_FLAGS, Options
from jaxgk.passes import pipeline
from jaxgk.passes.context import Context
from jaxgk.staging.primitive import optimized_p


def context_for(options: Options, target: str) -> Context:
    flagged = re.search(rf"--({'|'.join(DETERMINISM_FLAGS)})(=true|=1)?(\s|$)", os.environ.get("XLA_FLAGS", ""), re.I)
    options = dataclasses.replace(options, target=target, deterministic=options.deterministic or bool(flagged))
    no_kernels = 'has backend="xla"' if options.backend == "xla" else dispatch.device_refusal(target)
    return Context(
        options, targets.TARGETS[target], no_kernels, functools.partial(dispatch.sweep_refusal, target, options)
    )


def _context(module: Any, options: Options) -> Context | None:
    """None if the program must go to XLA as it is."""
    # An export must run without jaxgk, and a kernel over a sharded axis would make XLA gather it.
    is_one_device = getattr(module.axis_context, "num_devices", None) == 1
    if module.lowering_parameters.for_export or len(module.platforms) != 1 or not is_one_device:
        return None
    if options.interpret:
        return context_for(options, str(options.target))
    platform = module.platforms[0]
    target = "gpu" if platform in ("cuda", "rocm") else platform
    if options.target not in (None, target):
        raise ValueError(
            f"target={options.target!r}, but this compiles for {platform}. Add interpret=True to run it here."
        )
    return context_for(options, target) if target in targets.TARGETS and platform != "rocm" else None


def _lower(ctx: Any, *args: Any, jaxpr: Any, options: Options, name: str) -> Any:
    if context := _context(ctx.module_context, options):
        jaxpr = dispatch.expand(pipeline.run(Program.of(jaxpr), context, name)[-1], context.options).to_jaxpr()
    return mlir.lower_fun(functools.partial(evaluate, jaxpr), multiple_results=True)(ctx, *args)


mlir.register_lowering(optimized_p, _lower)
