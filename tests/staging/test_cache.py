"""A warm start plans and compiles nothing, and a bad entry is a miss."""

import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache, config

import jaxgk
from jaxgk.ops import registry
from jaxgk.staging import cache, door, store
from tests.helpers import assert_close, normal, wide

X = normal(600, 300)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "EXPANSIONS", {})
    with config.compilation_cache_dir(str(tmp_path)), config.persistent_cache_min_compile_time_secs(0):
        yield tmp_path / "jaxgk"
    compilation_cache.reset_cache()


def is_planned(shift=1.0, **options):
    def program(xp, x):
        return xp.tanh(x - x.mean(0) + np.full(300, shift, np.float32))

    with mock.patch.object(door, "rewrite", wraps=door.rewrite) as rewrite:
        got = jaxgk.optimize(lambda x: program(jnp, x), **options)(jnp.array(X))
    assert_close(got, program(np, wide(X)))
    return rewrite.called


def test_key_has_the_constants_the_options_the_donations_and_the_version(folder):
    assert [is_planned(), is_planned()] == [True, False]
    assert is_planned(2.0) and is_planned(backend="xla") and is_planned(donate_argnums=0)
    with mock.patch.object(cache, "_versions", lambda: "other"):
        assert is_planned()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[99:]]
)
def test_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    is_planned()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [is_planned(), is_planned()] == [True, False]


def test_folder_that_cannot_be_written_is_a_miss(folder):
    folder.write_text("a file")
    assert is_planned() and is_planned()


def test_program_with_a_callback_is_not_kept(folder):
    got = jaxgk.optimize(lambda x: jax.pure_callback(np.negative, x, x * 2).sum(0))(X)
    assert_close(got, -2 * wide(X).sum(0), 1e-4)
    assert not folder.exists()


def test_entries_used_longest_ago_go_first(tmp_path):
    for number, key in enumerate("abc"):
        store.write(tmp_path, key, {"part": os.urandom(1000)})
        os.utime(tmp_path / key, (number, number))
    assert store.read(tmp_path, "a")
    store.write(tmp_path, "d", {"part": os.urandom(1000)}, 2500)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "d"]


def test_another_process_loads_the_machine_code(tmp_path):
    code = """
import jax, jaxgk
from unittest import mock
from jaxgk.backends.cpu import native
with mock.patch.object(native, "load", wraps=native.load) as load:
    draw = jaxgk.optimize(lambda k: (jax.random.split(k)[0], jax.random.bits(k, (99_999,)).sum()))
    key, total = draw(jax.random.key(0))
print(load.called, jax.random.key_data(key)[0], total)
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings).split() for _ in "cw"
    )
    assert (cold[0], warm[0], cold[1:]) == (b"True", b"False", warm[1:])
