"""Whether a generated kernel would beat what XLA makes of the same equations."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import compat
from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, free_variables, nbytes, producers, size, users, variables
from jaxgk.ops import accumulations
from jaxgk.ops.elementwise import WITHOUT_EXPRESSION
from jaxgk.ops.rules import RULES, VIEWS
from jaxgk.passes.context import Context
from jaxgk.planning import cost
from jaxgk.planning.sweeps import Sweep
from jaxgk.planning.targets import Target

SMALLEST = 4096  # elements
CONTENDED = 32  # updates for each element of a scatter
# XLA puts these in one loop with the elementwise work around them.
FUSED_BY_XLA = {*RULES, *WITHOUT_EXPRESSION}
FUSED_BY_XLA |= {"random_bits", "cumsum", "cumprod", "cummax", "cummin", "dynamic_update_slice", "reduce_window_sum"}


def _no_gain_on_accelerator(sweep: Sweep, kernel: Kernel, shares_work: bool, target: Target) -> str | None:
    """There XLA streams as fast as anyone. A kernel has to save a pass, a temporary or contention."""
    scatters = [definition for definition in sweep.definitions if definition.start is not None]
    is_indexed = bool(scatters) or "gather" in kernel.primitives
    if target.name == "tpu" and is_indexed:
        return "moves rows one at a time, which JAX's own TPU kernels do not"
    if sweep.rows.count < target.cores:
        return "has too few rows to fill the device"
    if any(not d.unique and cost.points(d.domain) >= CONTENDED * d.buffer.size for d in scatters):
        return None
    accumulated = sum(name in accumulations.REDUCTIONS or name in accumulations.SCATTERS for name in kernel.primitives)
    if accumulated and (
        shares_work or len(sweep.definitions) > 1 or accumulated > 1 or "dot_general" in kernel.primitives[1:]
    ):
        return None
    return "is a single stream, which XLA runs as fast"


class Profit:
    def __init__(self, program: Program, context: Context) -> None:
        eqns = [inner for eqn in program.eqns for inner in (Kernel.of(eqn).eqns if is_kernel(eqn) else [eqn])]
        self._made, self._readers, self._context = producers(eqns), users(eqns), context
        self._sliced: set[Var] = set()  # what a scan reads from, or writes to, its stacked arrays
        if context.holder and context.holder.primitive.name == "scan":
            constants, carried = compat.scan_counts(context.holder)
            self._sliced = {*program.inputs[constants + carried :], *variables(program.outputs[carried:])}

    def too_small(self, eqns: Sequence[JaxprEqn]) -> str | None:
        def points(eqn: JaxprEqn) -> int:
            name = eqn.primitive.name
            if name in accumulations.SCATTERS:
                return size(accumulations.updates_of(eqn))
            return size(eqn.outvars[0]) * (accumulations.domain(eqn).terms if name in accumulations.REDUCTIONS else 1)

        if any(points(eqn) >= SMALLEST for eqn in eqns if eqn.primitive.name not in VIEWS):
            return None
        return f"computes fewer than {SMALLEST} elements, so a call would cost more than it saves"

    def _would_be_fused(self, eqn: JaxprEqn | None) -> bool:
        return eqn is not None and eqn.primitive.name in FUSED_BY_XLA and bool(self._context.refusal(eqn))

    def no_gain(self, sweep: Sweep, kernel: Kernel, shares_work: bool) -> str | None:
        """Why XLA should keep a sweep, or None. One that `shares_work` with another is sparing a temporary."""
        if reason := self.too_small(kernel.eqns):
            return reason
        if self._context.target.name != "cpu":
            return _no_gain_on_accelerator(sweep, kernel, shares_work, self._context.target)
        return None if shares_work else self._no_gain_on_cpu(sweep, kernel)

    def _no_gain_on_cpu(self, sweep: Sweep, kernel: Kernel) -> str | None:
        eqns, outputs = kernel.eqns, kernel.outputs
        if any(definition.combine not in (None, "set") for definition in sweep.definitions):
            return None
        # XLA does a plain map well, and can also do it inside its neighbours, which a foreign call prevents.
        stored = [
            var for var in free_variables(eqns) if var in self._sliced or self._would_be_fused(self._made.get(var))
        ]
        stored += [var for var in outputs if var in self._sliced or any(map(self._would_be_fused, self._readers[var]))]
        loss = sum(cost.keeping(nbytes(var)) + 2 * nbytes(var) for var in stored)
        gain = sum(definition.arithmetic for definition in sweep.definitions) / 2
        gain += sum(cost.traffic(nbytes(var)) for var in outputs if nbytes(var) >= cost.FRESH_BYTES)
        return "fuses with its neighbours in XLA" if loss > gain else None
