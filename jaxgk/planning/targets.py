"""Target profiles: what each kind of device clusters, and which of its sums it splits."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgk.loops.expr import BF16, F32
from jaxgk.loops.plan import MAX_TASKS, Merge
from jaxgk.ops.accumulations import REDUCTIONS, SCATTERS, Domain
from jaxgk.ops.rules import RULES
from jaxgk.planning.cost import CostModel

GPU_LONG_ROW = 1024
ASCEND_CORES = 32
USER_DEFINED = "user-defined"  # stands in the tables for every primitive given to `jaxgk.register`

_ONLY_ON_CPU = {"lgamma", "digamma"}
_NOT_ON_TPU = {
    *_ONLY_ON_CPU,
    *("sin", "cos", "asin", "acos", "atan", "atan2", "asinh", "acosh", "erf", "expm1", "floor", "rem", "ne", "lt"),
    *("le", "gt", "ge", "is_finite", "and", "or", "not", "select_n", "sign", "slice"),
    *(REDUCTIONS.keys() - {"reduce_sum", "dot_general"}),
    USER_DEFINED,
}
_LEVEL_ONE = {*REDUCTIONS, *(SCATTERS.keys() - {"dynamic_update_slice"}), "reshape", "transpose", "gather"}
_LEVELS = {name: int(name in _LEVEL_ONE) for name in (*RULES, *REDUCTIONS, *SCATTERS, USER_DEFINED)}


def _splits_on_gpu(space: Domain, _: np.dtype) -> bool:
    return len(space.shape) - 1 in space.kept or space.terms >= GPU_LONG_ROW


def _splits_on_ascend(space: Domain, dtype: np.dtype) -> bool:
    return dtype == F32 and math.prod(space.shape[: min(space.reduced, default=0)]) < ASCEND_CORES


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Target(CostModel):
    name: str
    levels: dict[str, int]  # of each clusterable primitive
    splits: Callable[[Domain, np.dtype], bool] | None  # None leaves it to the way that rows are cut
    merge: Merge  # of colliding writes, unless there is a reason for another
    local_bytes: int  # what the values of one row may take
    tile_bytes: int  # the least that the temporaries of one tile take, and still keep the device busy
    least_strip_bytes: int = 0  # of a piece of a large array that is still prefetched
    emulated: frozenset[np.dtype] = frozenset()  # types that XLA converts before it simplifies, and so does not
    clusters_products: bool = False  # of any shape, and not only thin ones
    has_product_kernels: bool = False
    holds_complex: bool = False
    indexes_freely: bool = False  # whether rows can be any axes, and windows, prefixes and samplers be indexed
    is_compiled: bool = True  # whether its kernels have ever become machine code
    outruns_xla: bool = False  # even on a single stream
    manages_memory: bool = False  # whether kernels fill, allocate and overwrite arrays themselves
    runs_loops: bool = False  # whether a kernel can hold loops and branches

    @functools.cached_property
    def inside_a_kernel(self) -> "Target":
        """There a stage costs no call, and the threads are awake."""
        return self.replace(launch=self.launch / 200, task=self.task / 16)

    def replace(self, **changes: Any) -> "Target":
        return dataclasses.replace(self, **changes)


KIB, MIB = 2**10, 2**20
_CPU = Target(
    name="cpu",
    levels=_LEVELS,
    splits=None,
    merge=Merge.PRIVATE,
    local_bytes=128 * KIB,
    tile_bytes=4 * MIB,
    least_strip_bytes=256,
    emulated=frozenset({BF16}),
    has_product_kernels=True,
    holds_complex=True,
    indexes_freely=True,
    outruns_xla=True,
    manages_memory=True,
    runs_loops=True,
    cores=8,
    memory_cores=3,
    max_tasks=MAX_TASKS,
    cache_bytes=512 * KIB,
    fresh_bytes=32 * MIB,  # glibc's threshold
    memory_byte=6.0,
    cache_byte=0.5,
    random_access=40.0,
    update=8.0,
    launch=2e5,
    dispatch=5e3,
    task=4e6,
    private_bytes=4 * MIB,
)
_GPU = Target(
    name="gpu",
    levels={name: level for name, level in _LEVELS.items() if name not in _ONLY_ON_CPU},
    splits=_splits_on_gpu,
    merge=Merge.ATOMIC,
    local_bytes=20 * KIB,
    tile_bytes=256 * MIB,
    cores=256,
    memory_cores=96,
    max_tasks=132 * 8,  # blocks that fill an H100
    cache_bytes=256 * KIB,  # of one multiprocessor
    fresh_bytes=math.inf,
    memory_byte=6.0,
    cache_byte=0.5,
    random_access=40.0,
    update=8.0,
    launch=5e7,  # 2.5 microseconds, at an H100's bandwidth
    exposed=0.02,
    dispatch=0,  # it is a launch like any other
    task=4e6,
    private_bytes=32 * MIB,
)
_TPU = _GPU.replace(
    name="tpu",
    levels={name: level for name, level in _LEVELS.items() if name not in _NOT_ON_TPU},
    splits=_splits_on_ascend,
    merge=Merge.SEQUENTIAL,
    local_bytes=128 * KIB,
    clusters_products=True,
    is_compiled=False,
    cores=8,
    memory_cores=3,
    cache_bytes=MIB,  # of one block in VMEM
)
TARGETS = {target.name: target for target in (_CPU, _GPU, _TPU)}


def cpu() -> Target:
    return TARGETS["cpu"]
