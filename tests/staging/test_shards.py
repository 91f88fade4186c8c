import json
import os
import socket
import subprocess
import sys

import pytest


def start(devices, *args):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.staging.many_devices", *args]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def check(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    report = json.loads(output.splitlines()[-1])
    for form in (report["around"], report["inside"], report["explicit"]):
        assert form["error"] < 1e-4
        assert form["kernels"] and not form["gathers"]
        assert 4 * form["bytes"][0] < form["bytes"][1]
    assert report["shard"]
    assert all(0 < taken <= limit < 2**22 for limit, taken in report["limits"])
    assert "Wrap it in jax.shard_map" in report["automatic"]


@pytest.mark.slow
def test_training_step_saves_memory_on_each_of_four_devices():
    check(start(4))


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.slow
def test_training_step_saves_memory_in_each_of_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start(1, address, str(number)) for number in range(2)]
    try:
        for process in processes:
            check(process)
    finally:
        processes[1].kill()
