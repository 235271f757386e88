"""Runs `sharded_checks.py` once on two gloo ranks and once on four."""

import json
import os
import subprocess
import sys

import pytest
import sharded_checks


@pytest.fixture(scope="module", params=[2, 4], ids="{}_ranks".format)
def failures_by_rank(request, tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("ranks"), request.param
    command = [sys.executable, sharded_checks.__file__, str(ranks), str(folder)]
    # The ranks stay on the CPU, so they add nothing to a list of kernels.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TORCH_HOPPER_RECORD", None)
    subprocess.run(command, check=True, timeout=600, env=environment)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("check", [check.__name__ for check in sharded_checks.CHECKS])
def test_equals_the_unsharded_result(failures_by_rank, check):
    for rank, failures in enumerate(failures_by_rank):
        if check in failures:
            pytest.fail(f"rank {rank}: {failures[check]}", pytrace=False)
