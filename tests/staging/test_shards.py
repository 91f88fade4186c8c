import json
import os
import socket
import subprocess
import sys

import jax
import pytest

import jaxgk
from tests.backends import devices
from tests.staging import automatic


def start(script, count, *args, **environment):
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count), "GLOO_SOCKET_IFNAME": "lo"}
    command, pipe = [sys.executable, "-m", f"tests.staging.{script}", *args], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | environment, stdout=pipe, stderr=pipe, text=True)


def report_of(process):
    try:
        output, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def check_as_jit(report, times_less=1):
    ours, theirs = report["received"]
    assert report["same_shardings"]
    assert "error" not in report or (report["error"] < 1e-5 and report["kernels"])  # if it ran
    assert ours.keys() <= theirs.keys() and sum(ours.values()) <= sum(theirs.values())
    assert times_less * report["bytes"][0] <= report["bytes"][1]


def check_smaller(form):
    assert form["error"] < 1e-4
    assert form["kernels"] and not form["gathers"]
    assert 4 * form["bytes"][0] < form["bytes"][1]


@pytest.mark.slow
def test_training_step_saves_memory_on_each_of_four_devices():
    report = report_of(start("many_devices", 4))
    check_smaller(report["manual"])
    check_smaller(report["explicit"])
    assert report["shard"]
    assert all(0 < taken <= limit < 2**22 for limit, taken in report["limits"])
    assert "one shard" in report["explained"]


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.slow
def test_training_step_saves_memory_in_each_of_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start("many_devices", 1, address, str(number)) for number in range(2)]
    try:
        for report in map(report_of, processes):
            check_smaller(report["manual"])
            check_as_jit(report["automatic"], 5)
    finally:
        processes[1].kill()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fully_sharded inner", "vocabulary enabled", "tensor scanned"])
def test_automatic_sharding_has_the_results_and_collectives_of_jit(case):
    check_as_jit(report_of(start("automatic", 4, case))[case], 3)


@pytest.mark.slow
def test_automatic_sharding_runs_from_a_warm_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    entries = []
    for _ in range(2):
        check_as_jit(report_of(start("automatic", 4, "data scanned", **cache))["data scanned"], 3)
        entries.append(set(tmp_path.glob("jit_function*")))
    assert entries[0] and entries[0] == entries[1]


def test_random_programs_and_shardings_give_the_results_of_one_device():
    assert report_of(start("random_shardings", 4, "12"))["with_kernels"] >= 3


@pytest.mark.skipif(not devices.IS_AVAILABLE, reason="needs jax-cuda13-plugin")
@pytest.mark.slow
def test_automatic_sharding_compiles_for_eight_cards():
    def described(array, sharding):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    mesh, args = automatic.arguments("data", devices.cards(8), described, tokens=(4096, 128))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = [transform(automatic.step).lower(*args).compile() for transform in (jaxgk.optimize, jax.jit)]
    check_as_jit(automatic.described(*compiled), 5)
