"""Our AdamW in place of PyTorch's, with the trainer's clipping inside its step."""

from typing import Any

import torch
from torch import Tensor

from ...blocks.linear import is_plain
from ...optim import AdamW
from ...recognition.attributes import home_of

_ADAMW = "adamw_torch", "adamw_torch_fused"
_REPLICATED = "NO", "MULTI_GPU", "MULTI_CPU"
_AROUND_STEP = "on_pre_optimizer_step", "on_optimizer_step"


def is_ours(optimizer: Any) -> bool:
    """Whether it was made by `replacement`, and not restored since."""
    inner = unwrapped(optimizer)
    return isinstance(inner, AdamW) and hasattr(inner, "hopper_logged_norm")


def unwrapped(optimizer: Any) -> Any:
    """accelerate wraps it once more for each call of `train`."""
    return unwrapped(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def why_not_replaced(trainer: Any) -> str | None:
    """As far as that is known before the trainer makes its optimizer."""
    if trainer.optimizer is not None:
        return None if is_ours(trainer.optimizer) else "it exists already"
    chosen = trainer.optimizer_cls_and_kwargs
    if not chosen and trainer.args.optim in _ADAMW:  # asking for another may import its package
        chosen = trainer.get_optimizer_cls_and_kwargs(trainer.args)
    kind, options = chosen or (None, dict[str, Any]())
    if kind is not torch.optim.AdamW:
        return "it is not PyTorch's AdamW"
    if not _can_take_norm(trainer):
        return "the weights are offloaded, or sharded otherwise than by FSDP2"
    if options.get("amsgrad"):
        return "it uses amsgrad"
    if trainer.accelerator.scaler is not None and not options.get("fused"):
        return "it is not fused, so in fp16 the scheduler waits at each overflow"
    return None


def _can_take_norm(trainer: Any) -> bool:
    accelerator = trainer.accelerator
    if accelerator.is_fsdp2:
        from torch.distributed.fsdp import CPUOffloadPolicy

        return not isinstance(accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy)
    trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
    return accelerator.distributed_type in _REPLICATED and all(map(is_plain, trained))


def replacement(plain: torch.optim.AdamW) -> AdamW:
    """For one that has not stepped yet."""
    settings = [plain.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")]
    optimizer = AdamW([{**group, "fused": True} for group in plain.param_groups], *settings)
    vars(optimizer).update(hopper_logged_norm=None, hopper_other_weights=None)
    optimizer.register_step_post_hook(_finish_clipping)
    return optimizer


def can_clip_in_step(trainer: Any) -> bool:
    """Not if a callback may look at the clipped gradients, or if the norm covers further ones."""
    optimizer: Any = unwrapped(trainer.optimizer)
    if not is_ours(optimizer):
        return False
    methods = (
        getattr(x, name) for x in trainer.callback_handler.callbacks for name in _AROUND_STEP
    )
    is_unwatched = all(home_of(method) == "transformers.trainer_callback" for method in methods)
    if optimizer.hopper_other_weights is None:  # only now, as FSDP2 has replaced them all
        stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
        optimizer.hopper_other_weights = [x for x in trainer.model.parameters() if x not in stepped]
    return is_unwatched and all(weight.grad is None for weight in optimizer.hopper_other_weights)


def clip_in_step(trainer: Any, max_norm: float) -> Tensor:
    """Gives a tensor that holds the norm once the next step has run."""
    optimizer = unwrapped(trainer.optimizer)
    optimizer.max_grad_norm = max_norm
    optimizer.hopper_logged_norm = torch.full((), torch.nan, device=trainer.args.device)
    return optimizer.hopper_logged_norm


def _finish_clipping(optimizer: Any, *_: Any) -> None:
    if optimizer.hopper_logged_norm is not None:
        optimizer.hopper_logged_norm.copy_(optimizer.grad_norm)
        optimizer.hopper_logged_norm = optimizer.max_grad_norm = None


def restore_optimizer(trainer: Any) -> None:
    """It stays the object that the scheduler holds, with its state."""
    if is_ours(trainer.optimizer):
        unwrapped(trainer.optimizer).__class__ = torch.optim.AdamW
