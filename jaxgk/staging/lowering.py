"""The rewrite, at the one time when the platform, the devices and what is donated are all known."""

from typing import Any

from jax.interpreters import mlir

from jaxgk import compat
from jaxgk.graph.program import Program
from jaxgk.options import Options
from jaxgk.staging import cache, door, site
from jaxgk.staging.primitive import optimized_p


def _lower(ctx: Any, *args: Any, jaxpr: Any, options: Options, name: str) -> Any:
    jaxpr = compat.low_level(jaxpr)
    where = site.of_lowering(ctx, Program.of(jaxpr), options)
    return cache.lowered(
        lambda: door.rewrite(jaxpr, options, where, name).lowerable(), jaxpr, options, where, ctx, *args
    )


mlir.register_lowering(optimized_p, _lower)
