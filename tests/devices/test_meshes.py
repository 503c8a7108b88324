"""Runs each of `scenarios.py` on simulated CPU devices."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def start(devices, *arguments):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(
        [sys.executable, "-m", "tests.devices.scenarios", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=240)[0]
            assert process.returncode == 0 and "passed" in output, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "explicit_mesh",
        "own_loop",
        "every_kind_of_generation",
        "with_the_loop_of_an_accelerator",
        "a_model_that_names_explicit_axes",
        "scanned_stacks_stay_in_place",
        "shared_keys_blocks_and_masks",
        "partitioned_parameters",
        "under_shard_map",
        "generation_under_shard_map",
        "weights_on_the_second_device",
    ],
)
def test_four_devices(scenario):
    finish(start(4, scenario))


@pytest.mark.slow
def test_two_processes_on_loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    finish(*[start(2, "one_of_two_processes", port, number) for number in range(2)])
