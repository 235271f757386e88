"""Runs `sharded_checks.py` on gloo ranks, on the CPU and on one GPU, and on a single NCCL rank."""

import json
import os
import subprocess
import sys

import pytest

from tests.integrations import sharded_checks

GROUPS = [("cpu", "gloo", 2), ("cpu", "gloo", 4), ("cuda", "gloo", 4), ("cuda", "nccl", 1)]


@pytest.mark.parametrize(
    ("device", "backend", "ranks"),
    [pytest.param(*group, marks=[pytest.mark.gpu] * (group[0] == "cuda")) for group in GROUPS],
)
def test_every_check_equals_the_unsharded_result(tmp_path, device, backend, ranks):
    command = [
        sys.executable,
        "-m",
        sharded_checks.__name__,
        device,
        backend,
        str(ranks),
        str(tmp_path),
    ]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    subprocess.run(command, check=True, timeout=600, env=os.environ | hidden)
    failures = {}
    for rank in range(ranks):
        failures = json.loads((tmp_path / f"{rank}.json").read_text()) | failures
    if failures:
        pytest.fail(
            "\n".join(f"{check}: {text}" for check, text in failures.items()), pytrace=False
        )
