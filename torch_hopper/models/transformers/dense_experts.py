"""Llama 4's mixture. It gives every expert every token, scaled by a score that is mostly zero."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._torch_internals import assert_async
from ...blocks.linear import gemm_dtype, is_plain
from ...functional.experts import moe
from ...recognition.binding import bound
from ...recognition.guards import Guard
from ...recognition.operations import ACTIVATION_FUNCTIONS
from ...recognition.recognise import recognise
from ...recognition.trial import Trial
from ...recognition.verdicts import Unsuitable
from ...reference.gemm import activate
from ...specs.gemm.parts import GATED

_EXPERTS, _WIDTH, _HIDDEN = 3, 8, 6


def is_candidate(module: nn.Module) -> bool:
    children: Any = dict(module.named_children())
    has_parts = children.keys() == {"experts", "router", "shared_expert"}
    return (
        has_parts
        and hasattr(children["router"], "top_k")
        and not hasattr(module.experts, "has_gate")
    )


def _recognise(trial: Trial) -> str:
    """Its activation."""
    trial.check_arguments()
    module, x = trial.module, trial.rows(_WIDTH)
    first = trial.sample(trial.randn(_EXPERTS, _WIDTH, 2 * _HIDDEN))
    second = trial.sample(trial.randn(_EXPERTS, _HIDDEN, _WIDTH))
    route, score, shared = [trial.linear_map(_WIDTH, n) for n in (_EXPERTS, _EXPERTS, _WIDTH)]
    trial.replace(module.router, lambda rows: (score(rows).sigmoid(), route(rows)))
    trial.replace(module.shared_expert, shared)
    trial.replace_tensor(module.experts, "gate_up_proj", by=first)
    trial.replace_tensor(module.experts, "down_proj", by=second)
    out, logits = trial.run(
        trial.call_forward, x, functions=(*ACTIVATION_FUNCTIONS, "repeat", "bmm")
    )
    rows = x.flatten(0, 1)
    preact = (score(rows).sigmoid().T[:, :, None] * rows) @ first
    for name in GATED if len(trial.functions()) == 4 and trial.agree(logits, route(rows)) else ():
        if trial.agree(out, shared(rows) + (activate(name, preact) @ second).sum(0)):
            return name
    raise Unsuitable("it computes something other than gated experts on scaled tokens")


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> str:
    return recognise(module, _recognise, guard, hidden_dim=_WIDTH, hidden_size=_WIDTH, **assumed)


class FusedDenseExperts(nn.Module):
    """An expert gives zeros for a score of zero, so it gets only the other tokens."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        is_usual = len(args) == 1 and not keywords and gemm_dtype(args[0]) is not None
        activation = bound(self, plan_of) if is_usual else None
        weights: tuple = (self.experts.gate_up_proj, self.experts.down_proj) if activation else ()
        if activation is None or not all(map(is_plain, weights)):
            return super().forward(*args, **keywords)
        rows: Tensor = args[0].flatten(0, -2)
        (scores, logits), top = self.router(rows), self.router.top_k
        is_sparse = (scores != 0).sum(-1).le(top).all()
        assert_async(is_sparse, "torch_hopper: a router chose over top_k experts; put it in `skip`")
        kept, indices = scores.abs().topk(top)
        slots = rows[:, None] * scores.gather(1, indices)[:, :, None]
        routes = indices[:, :, None], torch.ones_like(kept)[:, :, None]
        routed = moe(slots, weights[0].mT, weights[1].mT, *routes, activation=activation)
        shared = self.shared_expert(rows)
        return shared + (routed[:, 0] if top == 1 else routed.sum(1)).to(shared.dtype), logits
