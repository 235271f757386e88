"""A mixer's module: one block where that serves, and else its own `forward` on our kernels."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....blocks.linear import gemm_dtype
from ....blocks.mixer import Convolution, GatedNorm, Mixer, run_mixer
from ....blocks.one_call import OneCall, has_functions
from ....recognition.attributes import runs_as_recognised
from ....recognition.binding import bound_with
from ....recognition.guards import Guard
from ....recognition.verdicts import Unsuitable
from ... import gated_norms, linears
from ...parameters import Fetch, guard_places, is_taken, place_of
from .forward import COPIES, forward_of
from .packing import CACHE_NAMES, cu_seqlens_of
from .plan import Plan, plan_of
from .sources import with_layers


class Parts(NamedTuple):
    """The children that a plan names, as they are now."""

    plan: Plan
    sources: tuple
    convolution: Any
    norm: tuple[Any, gated_norms.Plan] | None
    output: linears.Projection


class Description(NamedTuple):
    forward: str
    """Its name in `COPIES`."""
    parts: Parts | None
    """None if it cannot run as a block."""


def parts_of(module: nn.Module, guard: Guard) -> Parts:
    def projection(name: str) -> linears.Projection:
        return linears.describe(guard.read(module, name), guard)

    plan, norm = plan_of(module, guard), None
    if plan.norm is not None:
        child = guard.read(module, plan.norm)
        if not (runs_as_recognised(child, guard) and isinstance(child, gated_norms.FusedGatedNorm)):
            raise Unsuitable(f"its {plan.norm} must be called")
        norm = child, gated_norms.plan_of(child, guard)
        guard_places(child, guard)
    convolution = guard.read(module, plan.convolution)
    guard_places(module, guard)
    guard_places(convolution, guard, "bias")
    sources = tuple(with_layers(source, projection) for source in plan.sources)
    return Parts(plan, sources, convolution, norm, projection(plan.output))


def describe_parts(module: nn.Module, guard: Guard) -> Parts | None:
    try:
        return parts_of(module, guard)
    except Unsuitable:
        return None


def describe(module: nn.Module, guard: Guard) -> Description | None:
    try:
        forward = forward_of(module, guard)
    except Unsuitable:
        return None
    return None if forward is None else Description(forward, describe_parts(module, guard))


def block_of(module: nn.Module, parts: Parts, fetch: Fetch = getattr) -> Mixer | None:
    """None if a parameter that no child is called for is no plain tensor now."""
    plan, sources, child, norm, output = parts
    weight, bias = fetch(child, "weight"), fetch(child, "bias")
    vectors = tuple([fetch(module, name) for name in plan.vectors])
    norm_weight = None if norm is None else fetch(norm[0], "weight")
    if not all(is_taken(x) for x in (weight, bias, norm_weight, *vectors)):
        return None
    return Mixer(
        tuple([with_layers(source, partial(linears.block_of, fetch=fetch)) for source in sources]),
        Convolution(weight, bias, plan.activation, plan.masks_convolution),
        plan.scan,
        vectors,
        None if norm is None else GatedNorm(norm_weight, *norm[1]),  # type: ignore[arg-type]
        linears.block_of(output, fetch),
    )


def block_arguments(parts: Parts, x: Any, keywords: dict[str, Any]) -> tuple | None:
    """The mask and the documents, if the block can serve this call."""
    if not isinstance(x, Tensor) or x.dim() != 3 or not gemm_dtype(x):
        return None
    if any(keywords.get(name) is not None for name in CACHE_NAMES) or x.numel() == 0:
        return None
    mask = keywords.get("attention_mask")
    is_usual = mask is None or (isinstance(mask, Tensor) and mask.shape == x.shape[:2])
    if not is_usual or any(name in keywords for name in parts.plan.untried):
        return None
    return mask, cu_seqlens_of(keywords, x.shape[0], x.shape[1])


def _call_of(module: nn.Module, mixer: Description | None) -> OneCall | None:
    block = block_of(module, mixer.parts, place_of) if mixer and mixer.parts else None
    return None if block is None or has_functions(block) else OneCall(run_mixer, block)


class FusedMixer(nn.Module):
    keeps_signature = True

    def forward(self, *args: Any, **keywords: Any) -> Any:
        mixer, call = bound_with(self, describe, partial(_call_of, self))
        if mixer is None:
            return super().forward(*args, **keywords)
        x: Any = args[0] if args else keywords.get("hidden_states")
        parts = mixer.parts if len(args) <= 1 else None
        if parts is not None and (arguments := block_arguments(parts, x, keywords)) is not None:
            if call is not None and (weights := call.weights()) is not None:
                return call.run(weights, x, *arguments)[0]
            if (block := block_of(self, parts)) is not None:
                return run_mixer(block, x, *arguments)[0]
        return getattr(COPIES, mixer.forward)(self, *args, **keywords)
