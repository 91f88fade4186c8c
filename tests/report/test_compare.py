import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgk
from jaxgk.report import agreement
from tests.helpers import normal, spec


def test_time_memory_and_agreement_are_measured():
    def pairs(x, scale):
        distance = jnp.exp(-abs(x[:, None] - x[None]) * scale)
        return distance.sum(0), jnp.sort(x), (distance * distance).max(1)

    result = jaxgk.compare(pairs, static_argnums=1, donate_argnums=0)(normal(3000), 2.0)
    assert result.agrees
    assert result.jit.peak_bytes > 3000 * 3000 * 4 * 0.8 > 4 * result.jaxgk.peak_bytes
    assert result.speedup == result.jit.seconds / result.jaxgk.seconds
    assert json.loads(json.dumps(result.to_dict()))["memory_ratio"] > 4
    assert "results agree" in str(result)


@pytest.mark.parametrize(
    ("got", "expected", "exact", "agrees"),
    [
        ([1.0, np.nan], [1.00001, np.nan], None, True),
        ([1.0, 2.0], [1.0, 2.1], [1.0, 2.1], False),
        ([1.0, 2.0], [1.0, np.nan], [1.0, np.nan], False),
        ([1.0, 2.0], [1.0, 256.0], [1.0, 2.0], True),  # jit is the one that is wrong
    ],
)
def test_agreement(got, expected, exact, agrees):
    assert agreement.judge(np.float32(got), np.float32(expected), lambda: np.float64(exact))[1] == agrees


def test_keys_and_integers_must_be_equal():
    assert agreement.judge([jax.random.key(0), np.int32(1)], [jax.random.key(0), np.int32(1)], list) == (0, True)
    assert not agreement.judge(jax.random.key(0), jax.random.key(1), lambda: None)[1]


def test_abstract_arguments_are_refused():
    with pytest.raises(TypeError, match="needs arrays"):
        jaxgk.compare(jnp.sin)(spec(3))
