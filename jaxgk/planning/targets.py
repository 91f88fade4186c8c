"""Target profiles: what each kind of device clusters, and which of its sums it splits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgk.loops.expr import F32
from jaxgk.ops.accumulations import REDUCTIONS, SCATTERS, Domain
from jaxgk.ops.rules import RULES
from jaxgk.planning import cost

GPU_LONG_ROW = 1024
ASCEND_CORES = 32
USER_DEFINED = "user-defined"  # stands in the tables for every primitive given to `jaxgk.register`

_NOT_ON_TPU = {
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


class Target(NamedTuple):
    name: str
    levels: dict[str, int]  # of each clusterable primitive
    wide_products: bool  # whether matrix products of any shape are clustered, and not only thin ones
    splits: Callable[[Domain, np.dtype], bool] | None  # None leaves it to the way that rows are cut
    cores: int  # how many rows it takes to keep the device busy
    local_bytes: int  # what the values of one row may take
    tile_bytes: int  # the least that the temporaries of one tile take, and still keep the device busy


TARGETS = {
    "cpu": Target("cpu", _LEVELS, False, None, cost.CORES, 128 * 1024, 4 * 2**20),
    "gpu": Target("gpu", _LEVELS, False, _splits_on_gpu, 256, 20 * 1024, 256 * 2**20),
    "tpu": Target(
        "tpu",
        {name: n for name, n in _LEVELS.items() if name not in _NOT_ON_TPU},
        True,
        _splits_on_ascend,
        8,
        128 * 1024,
        256 * 2**20,
    ),
}
