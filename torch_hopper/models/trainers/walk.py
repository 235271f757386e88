"""`optimize` for a trainer: all its models alike, their heads, and its optimizer."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from ...nn.adoption import adopt
from ...recognition.verdicts import Unsuitable
from ...runtime.checks import refuse
from ..report import OptimizationReport
from . import optimizer, reference_log_probs
from .full_precision import allow_full_precision
from .losses import fuse_losses
from .trainer import OptimizedTrainer, models_of

OptimizeModel = Callable[[nn.Module, bool, list[str]], OptimizationReport]
_IN_FP32 = "it computes in fp32, which our attention does not: set bf16=True"
_ROUNDS_ALIKE = "a model and its reference must round alike"


def fuse_trainer(
    trainer: Any, fp8: bool, patterns: list[str], optimize_model: OptimizeModel
) -> OptimizationReport:
    if trainer.args.use_liger_kernel:
        refuse("use_liger_kernel", True, "False, as Liger would replace the same modules")
    reference_log_probs.put_back(trainer)
    report, optimize = OptimizationReport(), partial(_fuse, trainer, fp8, patterns, optimize_model)
    for name, model in models_of(trainer).items():
        optimize(model, report, name)
    adopt(trainer, OptimizedTrainer)
    trainer.hopper_optimize = partial(optimize, report=report, prefix="")
    if reason := optimizer.why_not_replaced(trainer):
        report.skipped["optimizer"] = reason
    else:
        report.fused["optimizer"] = "AdamW with clipping"
    if reference_log_probs.are_precomputed(trainer):
        try:
            reference_log_probs.compute_again(trainer, patterns)
        except Unsuitable as error:
            report.skipped["the precomputed log-probabilities"] = str(error)
    return report


def _fuse(
    trainer: Any,
    fp8: bool,
    patterns: list[str],
    optimize_model: OptimizeModel,
    model: nn.Module,
    report: OptimizationReport,
    prefix: str,
) -> None:
    is_mixed = trainer.accelerator.mixed_precision != "no"
    is_wide = getattr(model, "dtype", None) == torch.float32
    if is_wide and not is_mixed and trainer.args.device.type == "cuda":
        optimize_model(model, False, ["*"])
        report.skipped[prefix] = _IN_FP32
        return
    if prefix:  # a pattern need only match in the model that is trained
        names = [name for name, _ in model.named_modules()]
        patterns = [x for x in patterns if any(fnmatchcase(name, x) for name in names)]
    has_reference = getattr(trainer, "ref_model", None) is not None
    is_compared = has_reference or reference_log_probs.are_precomputed(trainer)
    stays_16_bit = fp8 and is_compared and prefix in ("", "ref_model")
    of_model = optimize_model(model, fp8 and not stays_16_bit, patterns)
    of_model.without_fp8 |= {"": _ROUNDS_ALIKE} if stays_16_bit else {}
    if prefix and of_model.skipped.get("") != "it is in skip":  # its own loss is never asked for
        of_model.skipped.pop("", None)
    if is_mixed and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # they cast
        allow_full_precision(model)
    fuse_losses(model, of_model, report, prefix, trainer)
    report.include(prefix, of_model)
