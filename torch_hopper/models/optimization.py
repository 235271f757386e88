"""`optimize`: the walk over any model, and then each library's part of it."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import nn

from ..runtime.checks import refuse
from .any_block import FusedBlock, fuse_blocks
from .block_replay import share_tapes
from .image_blocks import fuse_image_blocks
from .report import OptimizationReport, largest_costs
from .restoration import is_optimized, undo
from .trainers.trainer import is_trainer
from .walk import Walk

if TYPE_CHECKING:
    from transformers import Trainer


def optimize(
    model: "nn.Module | Trainer", *, fp8: bool = False, skip: Iterable[str] = ()
) -> OptimizationReport:
    """Makes a model run our kernels, fused over whole blocks where it has the usual ones.

    Every module stays the same object, with the same parameters, hooks and state dict. A block is
    tried first, and left alone if it computes anything unexpected. It is tried again whenever
    something changes that it relies on. A second call sets the model to its own arguments.

    Args:
        model: is changed in place. It may be on the meta device. On a GPU, fp32
            attention needs autocast. Given transformers' `Trainer` or one of TRL's, it changes all
            the trainer's models alike, and its optimizer.
        fp8: makes linear layers and experts multiply in fp8 in the calls where that is faster. The
            output head, routers and layers with adapters never do.
        skip: glob patterns of module names. These modules, and all in them, are left alone. Each
            pattern must match a module.

    Returns:
        What was fused, and what was left and why.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 256))
        >>> print(torch_hopper.optimize(model, skip=["0"]))
        Fused 1: linear layer.
        Left 0 alone: it is in skip.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        refuse("skip", patterns, "glob patterns of module names")
    if is_trainer(model):
        from .trainers.walk import fuse_trainer

        return fuse_trainer(model, fp8, patterns, _fuse_model)
    if not isinstance(model, nn.Module):
        refuse("model", f"a {type(model).__name__}", "a torch.nn.Module or a transformers.Trainer")
    report = _fuse_model(model, fp8, patterns)
    if "trl" in sys.modules:
        from .trainers.losses import fuse_losses

        fuse_losses(model, report, report)
    return report


def _fuse_model(model: nn.Module, fp8: bool, patterns: list[str]) -> OptimizationReport:
    walk = Walk(model, patterns)
    if is_optimized(model):
        undo(model, may_stay=set(walk.modules.values()))
    walk.fuse_leaves(fp8)
    walk.fuse_transposed_linears(fp8)
    walk.fuse_mlps()
    if "transformers" in sys.modules:
        from .transformers.walk import fuse_models

        fuse_models(walk, fp8)
    fuse_blocks(walk)
    fuse_image_blocks(walk)
    share_tapes(x for x in walk.modules.values() if isinstance(x, FusedBlock))
    walk.report.largest_costs = largest_costs(model, walk.report)
    return walk.report
