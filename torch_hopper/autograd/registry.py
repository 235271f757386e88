"""Registers gradients and autocast rules directly at their dispatch keys.

`torch.library.register_autograd` costs three times the host time on ops with many arguments, and
`register_autocast` rejects keyword-only arguments. PyTorch's private names stay in this file.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from ..ops.registry import LIBRARY, Call

Context = Any
Save = Callable[[Context, tuple, dict[str, Any], Any], None]
Backward = Callable[..., Sequence[Tensor | None]]
_PLAIN_CUDA = DispatchKeySet(DispatchKey.CUDA).add(DispatchKey.AutogradCUDA).raw_repr()


def _run_below(call: type[Call], keys: DispatchKeySet, args: tuple, options: dict[str, Any]) -> Any:
    # No tensor needs a gradient here, so plain ones can skip a second trip through the dispatcher.
    if keys.raw_repr() == _PLAIN_CUDA:
        return call.run_on_cuda(args, options)
    with torch._C._AutoDispatchBelowAutograd():
        return call.op.redispatch(keys & torch._C._after_autograd_keyset, *args, **options)


def _needs_gradient(args: tuple) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def register_gradient(
    call: type[Call], save: Save, backward: Backward, lists: bool = False
) -> None:
    """`save(ctx, args, options, outputs)` receives every positional argument, defaults included.

    `backward(ctx, *grads)` returns their gradients, of which it may leave out the last. An op that
    takes two `lists` and returns one has them flattened, for both.
    """
    count = sum(not argument.kwarg_only for argument in call.op._schema.arguments)

    def forward(ctx: Context, keys: DispatchKeySet, options: dict[str, Any], *args: Any) -> Any:
        if lists:
            length = options.pop("length")
            outputs = tuple(_run_below(call, keys, (args[:length], args[length:]), options))
        else:
            outputs = _run_below(call, keys, args, options)
        save(ctx, args, options, outputs)
        return outputs

    def padded_backward(ctx: Context, *grads: Tensor | None) -> tuple:
        return (None, None, *backward(ctx, *grads), *[None] * count)[: len(ctx.needs_input_grad)]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
    function: Any = type(f"Hopper{call.__name__}", (torch.autograd.Function,), methods)
    # Its Python wrapper only serves functorch.
    bare_apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> Any:
        if not _needs_gradient(args):
            return _run_below(call, keys, args, options)
        apply = function.apply if torch._C._are_functorch_transforms_active() else bare_apply
        if lists:
            return list(apply(keys, {"length": len(args[0]), **options}, *args[0], *args[1]))
        return apply(keys, options, *args, *[None] * (count - len(args)))

    LIBRARY.impl(call.op, kernel, "Autograd", with_keyset=True)


def register_mutation(call: type[Call]) -> None:
    """For an op that writes its first argument, and has no gradient."""

    def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> None:
        if _needs_gradient(args):
            raise ValueError(f"torch_hopper: {call.op} has no gradient, so call it under no_grad")
        _run_below(call, keys, args, options)
        torch.autograd.graph.increment_version(args[0])

    LIBRARY.impl(call.op, kernel, "Autograd", with_keyset=True)


def register_no_gradient(call: type[Call]) -> None:
    """The op may run on tensors that require a gradient, but a backward through it raises."""

    def backward(ctx: Context, *grads: Tensor | None) -> Sequence[Tensor | None]:
        raise NotImplementedError(f"torch_hopper: {call.op} has no gradient")

    register_gradient(call, lambda *_: None, backward)


def register_autocast(op: Any, cast: Sequence[int]) -> None:
    """Under autocast, the positional arguments at `cast` take its dtype, as those of `F.linear`."""

    def register(device: str, key: DispatchKey) -> None:
        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            eligible = (
                value is not None and value.dtype in _CASTABLE and value.device.type == device
            )
            return value.to(torch.get_autocast_dtype(device)) if eligible else value

        def kernel(*args: Any, **options: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(key)):
                converted = (convert(arg) if i in cast else arg for i, arg in enumerate(args))
                return op(*converted, **options)

        LIBRARY.impl(op, kernel, key.name)

    register("cuda", DispatchKey.AutocastCUDA)
    register("cpu", DispatchKey.AutocastCPU)


_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)
