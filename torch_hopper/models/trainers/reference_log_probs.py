"""With `precompute_ref_log_probs`, a trainer has run its reference before that was optimised.

The difference between two ways of rounding would then count as reward. So it runs once more.
"""

import sys
from typing import Any

import torch

from ...recognition.verdicts import Unsuitable

_HASH, _BEFORE = "_precompute_model_hash", "hopper_precomputed"


def are_precomputed(trainer: Any) -> bool:
    return bool(getattr(trainer, "precompute_ref_logps", False))


def compute_again(trainer: Any, skip: list[str]) -> None:
    from trl.trainer.utils import hash_module

    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if is_sharded or getattr(trainer, _HASH, None) != hash_module(
        trainer.ref_model or trainer.model
    ):
        raise Unsuitable("the model that computed them is gone, or sharded")
    args = trainer.args

    def computed(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: computed(value, key, batch_size) for key, value in dataset.items()}
        if dataset is None:
            return None
        stale = [x for x in dataset.column_names if x.startswith("ref_") and x.endswith("logps")]
        batch_size = args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset.remove_columns(stale), name, batch_size)

    def change(name: str, value: Any) -> None:
        vars(trainer).setdefault(_BEFORE, {})[name] = getattr(trainer, name), value
        setattr(trainer, name, value)

    # It is the key of TRL's cache, and so must name all that decides the rounding.
    change(_HASH, f"{getattr(trainer, _HASH)} {sys.modules['torch_hopper'].__version__} {skip}")
    with torch.random.fork_rng(devices=[]):  # a data loader draws its seed
        train = computed(trainer.train_dataset, "train", args.per_device_train_batch_size)
        change("train_dataset", train)
        change(
            "eval_dataset", computed(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)
        )


def put_back(trainer: Any) -> None:
    for name, (old, new) in vars(trainer).pop(_BEFORE, {}).items():
        if getattr(trainer, name) is new:
            setattr(trainer, name, old)
