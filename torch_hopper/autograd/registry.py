"""Registers gradients and autocast rules directly at their dispatch keys.

`torch.library.register_autograd` costs three times the host time on ops with many arguments, and
`register_autocast` rejects keyword-only arguments. PyTorch's private names stay in this file.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from ..ops.registry import LIBRARY, Call

Context = Any
Save = Callable[[Context, tuple, Any], tuple]
Backward = Callable[..., Sequence[Tensor | None]]
_PLAIN_CUDA = DispatchKeySet(DispatchKey.CUDA).add(DispatchKey.AutogradCUDA).raw_repr()
_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)
_LEFT_OUT = (False,) * 16
"""The dispatcher leaves out the last arguments where they have their default."""
_KERNELS: dict[Any, Callable] = {}
_pending = threading.local()
"""Hands keys and options to a node's forward. An input that is no tensor costs a microsecond."""
_is_grad_enabled, _any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad
_has_transforms, _bits_of = torch._C._are_functorch_transforms_active, DispatchKeySet.raw_repr


def _run_below(call: type[Call], keys: DispatchKeySet, args: tuple, options: dict[str, Any]) -> Any:
    # No tensor needs a gradient here, so plain ones can skip a second trip through the dispatcher.
    if _bits_of(keys) == _PLAIN_CUDA:
        return call.run_on_cuda(args, options)
    with torch._C._AutoDispatchBelowAutograd():
        return call.op.redispatch(keys & torch._C._after_autograd_keyset, *args, **options)


def register_gradient(
    call: type[Call], save: Save | None, backward: Backward, lists: bool = False
) -> None:
    """`save(ctx, args, outputs)` returns the tensors to keep. Without it, the given ones are kept.

    `args` is every positional argument, defaults included. `backward(ctx, *grads)` returns their
    gradients, of which it may leave out the last. An op that takes two `lists` and returns one has
    them flattened, for both. The options are `ctx.options`.

    Each step of `save` adds to a call's host time, so it leaves what it can to `backward`.
    """
    padding = tuple(None for argument in call.op._schema.arguments if not argument.kwarg_only)
    run_on_cuda = call.run_on_cuda

    def forward(ctx: Context, *args: Any) -> Any:
        keys, options = _pending.request
        if options:
            ctx.options = options
            if "narrow_weight" in options:
                ctx.has_master = True
                args = args[0], options.pop("narrow_weight"), *args[2:]
        if lists:
            length = options.pop("length")
            outputs = tuple(_run_below(call, keys, (args[:length], args[length:]), options))
        elif _bits_of(keys) == _PLAIN_CUDA:  # as `_run_below` would, without the time of a call
            outputs = run_on_cuda(args, options)
        else:
            outputs = _run_below(call, keys, args, options)
        ctx.to_save = save(ctx, args + padding[len(args) :], outputs) if save else args
        return outputs

    def padded_backward(ctx: Context, *grads: Tensor | None) -> tuple:
        return (*backward(ctx, *grads), *padding)[: len(ctx.needs_input_grad)]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
    function: Any = type(f"Hopper{call.__name__}", (torch.autograd.Function,), methods)
    # Most calls keep these defaults, which spares their context a dict.
    function._backward_cls.options, function._backward_cls.has_master = {}, False
    # Its Python wrapper only serves functorch.
    bare_apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> Any:
        if not (_is_grad_enabled() and _any_requires_grad(*args)):
            return _run_below(call, keys, args, options)
        apply = function.apply if _has_transforms() else bare_apply
        _pending.request = keys, options
        if lists:
            options["length"] = len(args[0])
            return list(apply(*args[0], *args[1]))
        return apply(*args)

    _KERNELS[call.op] = kernel
    LIBRARY.impl(call.op, kernel, "Autograd", with_keyset=True)


def needs_of(ctx: Context) -> tuple[bool, ...]:
    """Whether each positional argument needs a gradient, and then more that do not."""
    return ctx.needs_input_grad + _LEFT_OUT


def register_mutation(call: type[Call]) -> None:
    """For an op that writes its first argument, and has no gradient."""

    def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> None:
        if _is_grad_enabled() and _any_requires_grad(*args):
            raise ValueError(f"torch_hopper: {call.op} has no gradient, so call it under no_grad")
        _run_below(call, keys, args, options)
        torch.autograd.graph.increment_version(args[0])

    LIBRARY.impl(call.op, kernel, "Autograd", with_keyset=True)


def register_no_gradient(call: type[Call]) -> None:
    """The op may run on tensors that require a gradient, but a backward through it raises."""

    def backward(ctx: Context, *grads: Tensor | None) -> Sequence[Tensor | None]:
        raise NotImplementedError(f"torch_hopper: {call.op} has no gradient")

    register_gradient(call, lambda *_: (), backward)


def _is_master(weight: Tensor, narrow: Tensor) -> bool:
    return weight.dtype == torch.float32 != narrow.dtype and narrow.requires_grad


def register_autocast(op: Any, cast: Sequence[int], takes_master: bool = False) -> None:
    """Under autocast, the positional arguments at `cast` take its dtype, as those of `F.linear`.

    With `takes_master`, an fp32 weight in second place stays the input of the autograd node, which
    sets `ctx.has_master`, so that its gradient needs no cast. The narrow copy is what is multiplied
    and saved. It keeps its own history, for a double backward.
    """

    def register(device: str, key: DispatchKey) -> None:
        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            eligible = (
                value is not None and value.dtype in _CASTABLE and value.device.type == device
            )
            return value.to(torch.get_autocast_dtype(device)) if eligible else value

        def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(key)):
                converted = [convert(arg) if i in cast else arg for i, arg in enumerate(args)]
                if takes_master and _is_master(args[1], converted[1]):
                    options["narrow_weight"], converted[1] = converted[1], args[1]
                    return _KERNELS[op](keys.remove(key), *converted, **options)
                return op(*converted, **options)

        LIBRARY.impl(op, kernel, key.name, with_keyset=True)

    register("cuda", DispatchKey.AutocastCUDA)
    register("cpu", DispatchKey.AutocastCPU)
