"""Under torchrun: trainers whose models FSDP2 shards log what the plain ones do."""

import math
import os
import sys
from pathlib import Path

import torch

import torch_hopper
from tests.support.trainers import Builder, assert_logged_alike

if __name__ == "__main__":
    os.environ["CI"] = "1"  # or TRL would send telemetry
    for kind in ("sft", "dpo"):
        settings = {"fsdp": True, "fsdp_config": {"version": 2}}
        ours, plain, report = Builder(Path(sys.argv[1]), "cuda").pair(kind, **settings)
        assert isinstance(ours.model, torch.distributed.fsdp.FSDPModule)
        assert type(ours.optimizer.optimizer) is torch_hopper.optim.AdamW
        assert ours.optimizer.optimizer.grad_norm is not None
        assert_logged_alike(ours, plain)
        assert "Left" not in str(report) and not report.largest_costs, str(report)
    # FSDP2 rounds a model's outputs.
    assert ours.state.log_history[0]["loss"] == torch.tensor(math.log(2)).bfloat16().item()
