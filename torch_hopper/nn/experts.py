"""The experts of a mixture, without their router."""

from typing import Any

import torch
from torch import Tensor

from ..functional.experts import moe
from ..ops.experts.layer import checked_options
from ..specs.gemm.parts import GATED


class Experts(torch.nn.Module):
    """`moe` with its parameters: `weight_in`, `weight_out`, `bias_in` and `bias_out`.

    Args:
        num_experts, hidden_size, intermediate_size: E, H and I of `moe`.
        bias: whether both layers have one.
        activation, fp8_recipe, interleaved, swiglu_limit, swiglu_alpha, swiglu_offset: as in `moe`.

    Example:
        >>> experts, router = Experts(8, 512, 256), torch.nn.Linear(512, 8)
        >>> weights, indices = router(x).softmax(-1).topk(2)
        >>> y = experts(x, indices, weights)
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "swiglu",
        fp8_recipe: str | None = None,
        interleaved: bool = False,
        swiglu_limit: float | None = None,
        swiglu_alpha: float = 1.0,
        swiglu_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.options: dict = {
            "activation": activation,
            "fp8_recipe": fp8_recipe,
            "interleaved": interleaved,
            "swiglu_limit": swiglu_limit,
            "swiglu_alpha": swiglu_alpha,
            "swiglu_offset": swiglu_offset,
        }
        checked_options(**self.options)

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        inner = intermediate_size * (1 + (activation in GATED))
        self.weight_in = parameter(inner, hidden_size)
        self.weight_out = parameter(hidden_size, intermediate_size)
        self.bias_in = parameter(inner) if bias else None
        self.bias_out = parameter(hidden_size) if bias else None
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 runs the registration hooks of parameters only for a class that has this method.

        `ParallelExperts` needs them, to refuse a mesh that would mix up the ranks' experts.
        """
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` would for each expert."""
        for weight, bias in ((self.weight_in, self.bias_in), (self.weight_out, self.bias_out)):
            bound = max(weight.shape[2], 1) ** -0.5
            for tensor in (weight,) if bias is None else (weight, bias):
                torch.nn.init.uniform_(tensor, -bound, bound)

    def forward(self, input: Tensor, expert_indices: Tensor, expert_weights: Tensor) -> Tensor:
        tensors = input, self.weight_in, self.weight_out, expert_indices, expert_weights
        return moe(*tensors, self.bias_in, self.bias_out, **self.options)

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options.items())
        return ", ".join([*map(str, self.weight_out.shape), *options])
