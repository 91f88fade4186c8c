"""The kernels run in Pallas's interpreter, with its race and bounds checks, and are lowered. No TPU is needed."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call

import jaxgk
from benchmarks.programs import reports, workloads
from jaxgk.backends.tpu import tiles
from tests.backends import devices
from tests.helpers import assert_close, segment_sum, spec, whole, wide

IDS = np.random.default_rng(0).integers(0, 7, (2, 37))
FAMILIES = {
    "columns": (lambda xp, x, w: ((x * w).sum(0), (x * x).sum()), [whole(101, 700), whole(700)]),
    "rows": (lambda xp, x, w: (x * w[:, None]).sum(1), [whole(21, 1500), whole(21)]),
    "everything": (lambda xp, x: (x * x).sum(), [whole(128 * 70)]),
    "everything_ragged": (lambda xp, x: xp.maximum(x, 1).sum(), [whole(9001)]),
    "beside_an_output": (lambda xp, x: (y := x - x.sum(1, keepdims=True), y.sum(0)), [whole(101, 200)]),
    "segment_sum": (lambda xp, x, ids: segment_sum(xp, x * 2, ids, 7), [whole(37, 130), IDS[0]]),
    "one_wide": (lambda xp, x, ids: segment_sum(xp, x * 2, ids, 7), [whole(37), IDS[0]]),
    "gathered_rows": (lambda xp, x, ids: segment_sum(xp, x[ids[0]] * 2, ids[1], 7), [whole(7, 24), IDS]),
}


@pytest.mark.parametrize("vmem", [400_000, pytest.param(tiles.VMEM_BYTES, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_agrees_with_float64_and_has_no_race(family, vmem):
    program, args = FAMILIES[family]

    def function(*args):
        return program(jnp, *args)

    options = {"backend": "kernels", "enable_cluster_ops": ["lt", "select_n", "slice"]}
    with mock.patch.object(tiles, "VMEM_BYTES", vmem):
        got = jaxgk.optimize(function, target="tpu", interpret=True, **options)(*args)
        assert "tpu_custom_call" in devices.lower_for_tpu(jaxgk.optimize(function, **options), *args).as_text()
    assert_close(got, program(np, *wide(args)))
    assert not interpret_pallas_call.races.races_found


def test_out_of_range_indices_are_dropped():
    ids, x = np.array([0, -1, 3, 2**31 - 1, 2, -(2**31), 0], np.int32), whole(7, 8)
    function = jaxgk.optimize(
        lambda x, i: jax.ops.segment_sum(x, i, 3), target="tpu", interpret=True, backend="kernels"
    )
    assert_close(function(x, ids), [np.stack([x[0] + x[6], 0 * x[0], x[4]])])


@pytest.mark.parametrize("shape", [(5, 3), (100_003, 77), (1001, 500_001), (10**7,), (2**24,), (300, 7, 9)])
def test_blocks_are_legal_and_fit(shape):
    made, tile = [], tiles.tile
    with mock.patch.object(tiles, "tile", lambda sweep: made.append(tile(sweep)) or made[-1]):
        devices.lower_for_tpu(
            jaxgk.optimize(lambda x, y: (x * y).sum(0), backend="kernels"), spec(*shape), spec(*shape)
        )
    rows, columns = made[-1].block
    assert rows % 8 == 0 or rows == made[-1].row.extent
    assert columns % 128 == 0 or columns == made[-1].column.extent
    assert 2 * 3 * 4 * rows * -(-columns // 128) * 128 < 16 * 2**20


def test_auto_makes_no_pallas_kernel():
    function = jaxgk.optimize(lambda x: ((x * x).sum(0), x.sum()))
    assert "tpu_custom_call" not in devices.lower_for_tpu(function, spec(10**7, 3)).as_text()


@pytest.mark.parametrize("name", [*workloads.CASES, *reports.CASES])
@pytest.mark.slow
def test_workloads_lower(name):
    function, args = (workloads.CASES | reports.CASES)[name](0.1)
    lowered = devices.lower_for_tpu(jaxgk.optimize(function, backend="kernels"), *args)
    assert jax.tree.map(np.shape, lowered.out_info) == jax.tree.map(np.shape, jax.eval_shape(function, *args))
    assert "tpu_custom_call" in lowered.as_text() or name != "column_moments"
