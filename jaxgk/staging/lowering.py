"""The rewrite, at the one time when the platform and the number of devices are known."""

import dataclasses
import functools
import os
import re
from typing import Any

from jax.interpreters import mlir

from jaxgk.backends import dispatch
from jaxgk.graph.program import Program
from jaxgk.options import DETERMINISM_FLAGS, Options
from jaxgk.passes import pipeline
from jaxgk.passes.context import Context
from jaxgk.planning import targets
from jaxgk.staging import explicit, shards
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
    if module.lowering_parameters.for_export or len(module.platforms) != 1:  # an export must run without jaxgk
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
    context, axes, program = _context(ctx.module_context, options), ctx.module_context.axis_context, Program.of(jaxpr)
    is_one_shard = hasattr(axes, "manual_axes") and set(axes.manual_axes) == set(axes.mesh.axis_names)
    if context and (is_one_shard or (getattr(axes, "num_devices", None) == 1 and not shards.uses_a_mesh(program))):
        program = shards.on_one_shard(program) if is_one_shard else program
        jaxpr = dispatch.expand(pipeline.run(program, context, name)[-1], context.options).to_jaxpr()
    elif context:  # a kernel over a sharded axis would make XLA gather it
        jaxpr = shards.into_shard_maps(explicit.with_shard_maps(program), options, name).to_jaxpr()
    return shards.lower_as(jaxpr, ctx, *args)


mlir.register_lowering(optimized_p, _lower)
