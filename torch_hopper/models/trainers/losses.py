"""Finds out what computes a model's loss, so that it runs on our kernels or the report says why."""

from typing import Any

from torch import nn

from ...recognition.verdicts import Unsuitable
from ..report import OptimizationReport, largest_costs
from . import token_head

_SFT = "trl.trainer.sft_trainer"


def fuse_losses(
    model: nn.Module,
    report: OptimizationReport,
    shown: OptimizationReport,
    prefix: str = "",
    trainer: Any = None,
) -> None:
    """`report` is the model's. `shown` is the user's, in which the model has this prefix."""
    for name, module in model.named_modules():
        has_token_head = token_head.has_token_head(module)
        if not (has_token_head or report.fused.get(name) == "loss without logits"):
            continue
        if has_token_head and (found := _fuse_token_head(module, report, name)):
            head, path = found
            is_mean = _is_from(trainer, _SFT) and trainer.args.loss_type != "dft"
            head.reset(shown, f"{prefix}.{path}" if prefix else path, is_mean)
            head.skips_padding(module)
            report.largest_costs = largest_costs(model, report)
        if reason := trainer and _why_not_ours(trainer, has_token_head):
            report.fused.pop(name, None)
            shown.skipped["the loss"] = reason


def _fuse_token_head(
    model: Any, report: OptimizationReport, prefix: str
) -> tuple[token_head.TokenHead, str] | None:
    """Also gives the name of the head's linear layer."""
    head = model.get_output_embeddings()
    name = next(path for path, module in model.named_modules(prefix=prefix) if module is head)
    report.fused.pop(prefix, None)  # TRL never asks for the model's own loss
    steps = name.split(".")
    outers = (".".join(steps[:count]) for count in range(len(steps) + 1))
    if "it is in skip" in map(report.skipped.get, outers):
        return None
    for table, key in ((report.fused, name), (report.skipped, name), (report.skipped, prefix)):
        table.pop(key, None)
    try:
        fused = token_head.fuse_token_head(model)
    except Unsuitable as reason:
        report.skipped[name] = str(reason)
        return None
    report.fused[name] = token_head.KIND
    return fused, name


def _is_from(trainer: Any, home: str) -> bool:
    """By its bases' modules, as importing TRL takes seconds."""
    return any(kind.__module__.startswith(home) for kind in type(trainer).__mro__)


def _why_not_ours(trainer: Any, has_token_head: bool) -> str | None:
    is_trls = _is_from(trainer, "trl.")
    if is_trls and not has_token_head:
        return "this trainer computes it with code of its own"
    needs_logits = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    if needs_logits and (not is_trls or _is_from(trainer, _SFT)):
        return "compute_loss_func and label smoothing need the logits"
    return None
