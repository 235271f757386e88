"""A trainer's models, and what the trainer itself does otherwise once it is optimised."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import optimizer, reference_log_probs

_BESIDE_THE_MODEL = "ref_model", "teacher_model", "teacher_models", "reward_funcs"


def is_trainer(value: Any) -> bool:
    library = sys.modules.get("transformers.trainer")
    return library is not None and isinstance(value, library.Trainer)


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """Each once, without its wrappers. The trained one has no name."""
    found = {"": trainer.model}
    for name in _BESIDE_THE_MODEL:
        value = getattr(trainer, name, None)
        members = dict(enumerate(value)) if isinstance(value, list) else value
        for key, member in (members if isinstance(members, dict) else {None: value}).items():
            found[name if key is None else f"{name}.{key}"] = member
    names: dict[nn.Module, str] = {}
    for name, model in found.items():
        if isinstance(model, nn.Module):
            names.setdefault(
                trainer.accelerator.unwrap_model(model, keep_torch_compile=False), name
            )
    return {name: model for model, name in names.items()}


class OptimizedTrainer:
    _original: Any
    hopper_optimize: Callable[[nn.Module], object]

    def call_model_init(self: Any, *args: Any, **keywords: Any) -> nn.Module:
        model = super().call_model_init(*args, **keywords)  # type: ignore[misc]
        self.hopper_optimize(model)
        return model

    def create_optimizer(self: Any, *args: Any, **keywords: Any) -> Any:
        is_replaced = self.optimizer is None and not optimizer.why_not_replaced(self)
        made = super().create_optimizer(*args, **keywords)  # type: ignore[misc]
        if is_replaced and type(self.optimizer) is torch.optim.AdamW:
            made = self.optimizer = optimizer.replacement(self.optimizer)
        return made

    def _clips_in_step(self) -> bool:
        methods = self._original._clip_grad_norm, self._original._get_grad_norm
        is_usual = all(method.__module__ == "transformers.trainer" for method in methods)
        return is_usual and optimizer.can_clip_in_step(self)

    def _clip_grad_norm(self: Any, model: nn.Module) -> Any:
        if self._clips_in_step():
            return optimizer.clip_in_step(self, self.args.max_grad_norm)
        return super()._clip_grad_norm(model)  # type: ignore[misc]

    def _get_grad_norm(self: Any, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self._clips_in_step():
            return optimizer.clip_in_step(self, math.inf)
        return super()._get_grad_norm(model, grad_norm=grad_norm)  # type: ignore[misc]


def restore_trainer(trainer: Any) -> None:
    """All but its models."""
    if isinstance(trainer, OptimizedTrainer):
        optimizer.restore_optimizer(trainer)
        reference_log_probs.put_back(trainer)
        del trainer.hopper_optimize
        trainer.__class__ = trainer._original
