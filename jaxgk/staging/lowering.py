"""The rewrite, at the one time when the platform, the devices and what is donated are all known."""

from typing import Any

from jax.interpreters import mlir

from jaxgk import compat
from jaxgk.graph.program import Program
from jaxgk.options import Options
from jaxgk.staging import door, site
from jaxgk.staging.primitive import optimized_p


def _lower(ctx: Any, *args: Any, jaxpr: Any, options: Options, name: str) -> Any:
    jaxpr = compat.low_level(jaxpr)
    rewrite = door.rewrite(jaxpr, options, site.of_lowering(ctx, Program.of(jaxpr), options), name)
    return compat.lower_as(rewrite.lowerable(), ctx, *args)


mlir.register_lowering(optimized_p, _lower)
