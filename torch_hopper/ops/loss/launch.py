"""Runs the loss on Hopper. Logits exist only as tiles, and their gradient only as chunks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...reference.loss import Head
from ...runtime.launching import address, launch
from ...specs.base import ceil_div
from ...specs.gemm import parts
from ...specs.gemm.parts import LOGIT_TILE, Count
from ...specs.loss import rules
from ...specs.loss.kernels import METRICS, TokenLosses, TokenStatistics
from .gradients import Gradients, WeightFactors
from .logits import Logits


def statistics(head: Head, out: Tensor) -> Tensor:
    """`out` has room for `STATISTICS`, or for `METRICS`."""
    logits, has_metrics = Logits(head), out.shape[1] == len(METRICS)
    plan = rules.for_statistics(*logits.sizes)
    memory = logits.new_summaries(plan.rows)
    for chunk in logits.chunks(plan.rows):
        summaries = logits.summaries_of(chunk, memory)
        step = parts.Summarise(
            has_metrics,
            targets=summaries.targets,
            picked=summaries.picked,
            summaries=summaries.address,
        )
        logits.run(chunk, range(plan.columns), step)
        totals = TokenStatistics(has_metrics=has_metrics, summaries=summaries, out=address(out))
        launch(totals, logits.device)
    return out


def backward(
    head: Head, saved: Tensor, grad: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """It computes the logits again."""
    logits, saved, grad = Logits(head), saved.contiguous(), grad.contiguous()
    plan = rules.for_backward(*logits.sizes, logits.copied_bytes, logits.sms)
    gradients, memory = Gradients(logits, plan, needs), logits.new_logits(plan.rows, plan.columns)
    for chunk in logits.chunks(plan.rows):
        for first in range(0, logits.sizes[2], plan.columns):
            step = parts.SoftmaxGradient(
                targets=chunk.targets,
                order=chunk.order,
                statistics=address(saved),
                gradients=address(grad),
                first_column=first,
                scale=head.logit_scale,
            )
            columns = range(first, min(first + plan.columns, logits.sizes[2]))
            logits.run(chunk, columns, step, memory)
            gradients.add(chunk, columns, memory)
    return gradients.finish()


def one_pass(
    head: Head, needs: Sequence[bool], out: Tensor, is_mean: bool = False, z_loss: float = 0.0
) -> tuple[Tensor | None, ...] | None:
    """The summed loss's gradients, from one GEMM each. None where that is not accurate.

    `out` gets each token's share of the loss, or if it is a matrix, its `METRICS`.
    """
    logits, rounds = Logits(head), needs[1] and head.weight.itemsize == 2
    plan = rules.for_one_pass(*logits.sizes, logits.copied_bytes, rounds, logits.sms)
    if not plan:
        return None
    gradients = Gradients(logits, plan, needs)
    _run_chunks(logits, plan, _totals(head, out, is_mean, z_loss), gradients)
    return gradients.finish()


def one_chunk(
    head: Head, plan: rules.Chunks, needs: Sequence[bool], out: Tensor, is_mean: bool, z_loss: float
) -> tuple[tuple[Tensor | None, ...], WeightFactors]:
    """`one_pass` without the weight's GEMM, for a plan whose chunk has all tokens."""
    logits = Logits(head)
    gradients = Gradients(logits, plan, needs)
    factors = _run_chunks(logits, plan, _totals(head, out, is_mean, z_loss), gradients)
    return gradients.finish(), factors


def _totals(head: Head, out: Tensor, is_mean: bool, z_loss: float) -> TokenLosses:
    return TokenLosses(
        has_metrics=out.dim() == 2,
        out=address(out),
        is_mean=int(is_mean),
        z_loss=z_loss,
        logit_scale=head.logit_scale,
        softcap=head.softcap,
    )


def _run_chunks(
    logits: Logits, plan: rules.Chunks, totals: TokenLosses, gradients: Gradients
) -> WeightFactors:
    """Gives those of the last chunk, if `gradients` has not used them up."""
    tokens, columns = logits.sizes[0], range(plan.columns)
    memory, summary_memory = (
        logits.new_logits(plan.rows, plan.columns),
        logits.new_summaries(plan.rows),
    )
    references, factors = logits.new_floats(plan.rows, 4), logits.new_floats(plan.rows)
    # For each token its raised reference, and then for each chunk the count of its repeat.
    marks = memory.new_full((tokens + ceil_div(tokens, plan.rows),), -(2**31), dtype=torch.int32)
    for index, chunk in enumerate(logits.chunks(plan.rows)):
        summaries, first = logits.summaries_of(chunk, summary_memory), chunk.counted.first
        probe = parts.Summarise(
            targets=summaries.targets, picked=summaries.picked, summaries=address(references)
        )
        logits.run(chunk, columns[:LOGIT_TILE], probe)
        step = parts.Exponentiate(
            has_metrics=totals.has_metrics,
            targets=summaries.targets,
            picked=summaries.picked,
            summaries=summaries.address,
            references=probe.summaries,
            raised=address(marks) + 4 * first,
            repeat=address(marks) + 4 * (tokens + index),
        )
        logits.run(chunk, columns, step, memory)
        repeated = chunk._replace(counted=Count(step.repeat, first))
        logits.run(repeated, columns, replace(step, is_repeat=1), memory)
        spec = replace(
            totals,
            summaries=summaries,
            references=step.references,
            raised=step.raised,
            exponentials=parts.Matrix(address(memory), 2 * memory.stride(0)),
            factors=address(factors),
        )
        launch(spec, logits.device)
        gradients.add(chunk, columns, memory, spec.factors)
    return WeightFactors(memory, chunk.source, factors, logits.count)
