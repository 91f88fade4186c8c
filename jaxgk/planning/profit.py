"""Whether a generated kernel would beat what XLA makes of the same equations."""

from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.kernel import Kernel, contents
from jaxgk.graph.program import Program, free_variables, producers, users
from jaxgk.loops.index import points
from jaxgk.loops.plan import Sweep
from jaxgk.ops.atoms import nbytes, size, variables
from jaxgk.ops.table import ACCUMULATIONS, BY_COLUMNS, FUSED_BY_XLA, VIEWS
from jaxgk.planning import cost, work
from jaxgk.planning.targets import Target

CONTENDED = 32  # updates for each element of a scatter
_FUSING = FUSED_BY_XLA | BY_COLUMNS  # with the maps around them, under XLA


def _no_gain_on_accelerator(sweep: Sweep, kernel: Kernel, shares_work: bool, target: Target) -> str | None:
    """No kernel has been timed there, so one has to spare contention, or a temporary that XLA would store."""
    if not target.is_compiled:
        return f'is for a {target.name}, where no kernel has been compiled yet. backend="kernels" tries them'
    if sweep.count < target.cores:
        return "has too few rows to fill the device"
    scatters = (s for s in sweep.statements if s.scatters and not s.unique)
    if any(points(s.axes) >= CONTENDED * max(s.buffer.size, target.cores) for s in scatters):
        return None
    accumulated = sum(name in ACCUMULATIONS for name in kernel.primitives)
    is_read_twice = shares_work or len(sweep.statements) > 1 or accumulated > 1
    if not (accumulated and (is_read_twice or "dot_general" in kernel.primitives[1:])):
        return "is a single stream, which XLA runs as fast"
    largest = max((var for eqn in kernel.eqns if eqn.primitive.name not in VIEWS for var in eqn.outvars), key=size)
    if size(largest) < 2 * max(map(size, (*kernel.inputs, *kernel.outputs))):
        return 'spares no large temporary, and has not been timed on a card. backend="kernels" tries it'
    if target.keeping(nbytes(largest)) < target.launch * (1 + len(sweep.colliding)):  # each accumulator is filled first
        return "spares less time than its launches take"
    return None


class Profit:
    def __init__(
        self,
        program: Program,
        holder: JaxprEqn | None,
        call_cost: float,
        target: Target,
        refusal: Callable[[JaxprEqn], str | None],
    ) -> None:
        eqns = [inner for eqn in program.eqns for inner in contents(eqn)]
        self._made, self._readers, self._target, self._refusal = producers(eqns), users(eqns), target, refusal
        self._call_cost = call_cost
        self._sliced: set[Var] = set()  # what a scan reads from, or writes to, its stacked arrays
        if holder and holder.primitive.name == "scan":
            constants, carried = compat.scan_counts(holder)
            self._sliced = {*program.inputs[constants + carried :], *variables(program.outputs[carried:])}

    def too_small(self, eqns: Sequence[JaxprEqn]) -> str | None:
        return (
            None
            if work.repays_a_call(eqns, self._call_cost, self._target)
            else "has so little work that a call would cost more than it saves"
        )

    def _would_be_fused(self, eqn: JaxprEqn | None) -> bool:
        return eqn is not None and eqn.primitive.name in _FUSING and bool(self._refusal(eqn))

    def no_gain(self, kernel: Kernel, shares_work: bool) -> str | None:
        """Why XLA should keep a sweep, or None. One that `shares_work` with another is sparing a temporary."""
        assert kernel.plan
        sweep = kernel.plan.body
        if not self._target.outruns_xla:
            return _no_gain_on_accelerator(sweep, kernel, shares_work, self._target)
        return self.too_small(kernel.eqns) or (None if shares_work else self._no_gain_on_cpu(sweep, kernel))

    def _no_gain_on_cpu(self, sweep: Sweep, kernel: Kernel) -> str | None:
        eqns, outputs = kernel.eqns, kernel.outputs
        if any(statement.combine not in (None, "set") for statement in sweep.statements):
            return None
        # XLA does a plain map well, and can also do it inside its neighbours, which a foreign call prevents.
        stored = [
            var for var in free_variables(eqns) if var in self._sliced or self._would_be_fused(self._made.get(var))
        ]
        stored += [var for var in outputs if var in self._sliced or any(map(self._would_be_fused, self._readers[var]))]
        loss = sum(self._target.keeping(nbytes(var)) + 2 * nbytes(var) for var in stored)
        gain = sum(map(cost.of_statement, sweep.statements)) / 2
        gain += sum(self._target.traffic(nbytes(var)) for var in outputs if nbytes(var) >= self._target.fresh_bytes)
        return "fuses with its neighbours in XLA" if loss > gain else None
