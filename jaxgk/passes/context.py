"""What a pass knows beside its program."""

import dataclasses
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxgk.graph.kernel import Kernel
from jaxgk.graph.liveness import Owned
from jaxgk.loops.plan import Sweep
from jaxgk.ops import accumulations, pairs
from jaxgk.ops.atoms import size
from jaxgk.options import Options
from jaxgk.planning.matmul import is_full
from jaxgk.planning.targets import USER_DEFINED, Target

log = logging.getLogger("jaxgk")


@dataclasses.dataclass(frozen=True)
class Strategy:
    """How far to go for memory. The default is as far as costs no time."""

    tile_bytes: int | None = None  # what one tile's temporaries, or one kernel's partial results, may take
    recomputes: bool = False  # whether tile loops and scans compute values again whatever that costs
    segments: float = 0  # if not 0, checkpoints are placed, at this many times the usual density
    orders: bool = False  # whether XLA's own equations are held back until they are needed


@dataclasses.dataclass(frozen=True)
class Context:
    options: Options
    target: Target
    no_kernels: str | None  # why kernels of our own cannot run here
    sweep_refusal: Callable[[Sweep], str | None]  # why the target's back end cannot run a sweep
    owned: Owned = dataclasses.field(default_factory=dict)
    matrix_types: frozenset[str] = frozenset()  # whose products XLA can give to a unit that kernels do not use
    holder: JaxprEqn | None = None  # the equation whose body the program is
    in_loop: bool = False
    is_enclosed: bool = False  # whether the program is to be all in one kernel, with no help from XLA
    disruption: float = 0  # what a call would cost the loops around, which XLA could no longer compile whole
    tile_depth: int = 0  # how many tile loops the program is inside
    strategy: Strategy = Strategy()
    plans: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # by structure, as layers repeat each other

    def replace(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, **changes)

    def planned_once(self, kernel: Kernel, key: Hashable, plan: Callable[[], Sequence[Kernel]]) -> list[Kernel]:
        """The parts that `plan` makes of a kernel. Kernels that do the same share their plans, and so their code."""
        if (key := (key, kernel.structure)) not in self.plans:
            self.plans[key] = kernel.variables, plan()
        theirs, models = self.plans[key]
        names = dict(zip(theirs, kernel.variables, strict=True))
        return [kernel.like(model, names) for model in models]

    @property
    def call_cost(self) -> float:
        return self.target.launch + self.disruption

    @property
    def room(self) -> int:
        """What the temporaries of one kernel with loops may take."""
        return 2 * (self.strategy.tile_bytes or self.target.tile_bytes)

    def table_refusal(self, name: str, entry: str | None = None) -> str | None:
        """Why the operation table, as the options leave it, lacks a primitive. `entry` is its row in the table."""
        options, level = self.options, self.target.levels.get(entry or name)
        if options.enable_cluster_ops_only:
            return None if name in options.enable_cluster_ops_only else "is not in enable_cluster_ops_only"
        if name in options.disable_cluster_ops:
            return "is in disable_cluster_ops"
        if name in options.enable_cluster_ops:
            return None
        if level is None:
            return f"is not in the {self.target.name} table"
        return f"needs fusion_ops_level={level}" if level > options.fusion_ops_level else None

    def admits_registered(self, name: str) -> bool:
        return self.table_refusal(name, USER_DEFINED) is None

    def refusal(self, eqn: JaxprEqn) -> str | None:
        """Why an equation stays out of every cluster, or None if it may join one."""
        name = eqn.primitive.name
        if name == "keep":
            return "is marked with jaxgk.keep"
        if name == "after":
            return "holds a recomputation back until it is needed"
        if name == "collective":
            return "communicates between devices"
        for dtype in (atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)):
            is_held = self.is_enclosed or (
                pairs.is_complex(dtype) and self.target.holds_complex and not self.no_kernels
            )
            if pairs.is_pair(dtype) and not is_held:
                return f"has elements of type {dtype}"
        if reason := accumulations.refusal(eqn) or self.table_refusal(name):
            return reason
        if self.is_enclosed:
            return None
        is_assignment = accumulations.SCATTERS.get(name) == "set" and self.in_loop and not self.tile_depth
        if (
            is_assignment
            and self.options.backend == "auto"
            and size(eqn.outvars[0]) >= 4 * size(accumulations.updates_of(eqn))
        ):
            return "sets a small part of a loop's buffer, which a kernel that also reads it would have to copy"
        is_asked_for = name in self.options.enable_cluster_ops | self.options.enable_cluster_ops_only
        if name == "dot_general" and is_full(eqn) and not (self.target.clusters_products or is_asked_for):
            return "is a full matrix product"
        return None
