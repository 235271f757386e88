"""Registers gradients directly at the dispatch key.

`torch.library.register_autograd` costs three times the host time on ops with many arguments.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import DispatchKey, DispatchKeySet, Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual

from .. import _torch_internals as internals
from .._torch_internals import any_requires_grad, are_transforms_active, in_dual_level
from ..runtime.op import LIBRARY, Call

Context = Any
Save = Callable[[Context, tuple, Any], tuple]
Backward = Callable[..., Sequence[Tensor | None]]
Recorder = Callable[[DispatchKeySet, tuple, dict[str, Any], Tensor | None], Any]
"""Takes the keys, the arguments, the options, and perhaps a copy to use for the second argument."""
_PLAIN_CUDA = DispatchKeySet(DispatchKey.CUDA).add(DispatchKey.AutogradCUDA).raw_repr()
_LEFT_OUT = (False,) * 16
"""The dispatcher leaves out the last arguments where they have their default."""
_bits_of = DispatchKeySet.raw_repr
RECORDERS: dict[Any, Recorder] = {}
"""For each op, what runs it under a node of the autograd graph."""


def _run_below(call: type[Call], keys: DispatchKeySet, args: tuple, options: dict[str, Any]) -> Any:
    # No tensor needs a gradient here, so plain ones can skip a second trip through the dispatcher.
    if _bits_of(keys) == _PLAIN_CUDA:
        return call.run_kernels(args, options)
    return internals.redispatch_below_autograd(call.op, keys, args, options)


def _refuse_tangents(op: Any, args: tuple) -> None:
    tensors = filter(torch.is_tensor, internals.tree_leaves(args))
    if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(f"torch_hopper: {op} has no gradient in forward mode (jvp)")


def register_gradient(
    call: type[Call], save: Save | None, backward: Backward, lists: bool = False
) -> None:
    """`save(ctx, args, outputs)` returns the tensors to keep. Without it, the given ones are kept.

    `args` is every positional argument, defaults included. `backward(ctx, *grads)` returns their
    gradients, of which it may leave out the last. An op that takes two `lists` and returns one has
    them flattened, for both. The options are `ctx.options`.

    Each step of `save` adds to a call's host time, so it leaves what it can to `backward`.
    """
    arguments, run_kernels = internals.schema_of(call.op).arguments, call.run_kernels
    padding = tuple(None for argument in arguments if not argument.kwarg_only)
    sequences = [a.name for a in arguments if a.kwarg_only and isinstance(a.type, torch.ListType)]

    def forward(ctx: Context, *inputs: Any) -> Any:
        keys, args, ctx.options, narrow_weight = inputs[-1]
        if narrow_weight is not None:
            ctx.has_master, args = True, (args[0], narrow_weight, *args[2:])
        if are_transforms_active():
            with internals.outer_transforms_recording():
                outputs = _run_below(call, keys, args, ctx.options)
        else:
            outputs = _run_below(call, keys, args, ctx.options)
        if lists:
            args, outputs = inputs[:-1], tuple(outputs)
        ctx.to_save = save(ctx, args + padding[len(args) :], outputs) if save else args
        return outputs

    def padded_backward(ctx: Context, *grads: Tensor | None) -> tuple:
        return (*backward(ctx, *grads), *padding, None)[: len(ctx.needs_input_grad)]

    def apply_of(body: Callable, options: dict[str, Any]) -> Callable:
        methods = {"forward": staticmethod(body), "backward": staticmethod(padded_backward)}
        function = type(f"Hopper{call.__name__}", (torch.autograd.Function,), methods)
        # Most calls keep these defaults, which spares their context a dict.
        return internals.bare_apply(function, options=options, has_master=False)

    @lru_cache(maxsize=256)
    def plain_apply(**options: Any) -> Callable:
        """For plain CUDA tensors. The options are in the node's type, as each input costs time."""

        def plain_forward(ctx: Context, *args: Any) -> Any:
            outputs = run_kernels(args, options)
            ctx.to_save = save(ctx, args + padding[len(args) :], outputs) if save else args
            return outputs

        return apply_of(plain_forward, options)

    apply, apply_without_options = apply_of(forward, {}), plain_apply()

    def record(keys: DispatchKeySet, args: tuple, options: dict, narrow: Tensor | None) -> Any:
        inputs = (*args[0], *args[1]) if lists else args
        if are_transforms_active():
            with internals.enable_single_level_autograd_function():
                outputs = apply(*inputs, (keys, args, options, narrow))
        else:
            outputs = apply(*inputs, (keys, args, options, narrow))
        return list(outputs) if lists else outputs

    def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> Any:
        if in_dual_level():
            _refuse_tangents(call.op, args)
        is_plain = _bits_of(keys) == _PLAIN_CUDA
        if not (is_grad_enabled() and any_requires_grad(*args)):
            if is_plain:
                return run_kernels(args, options)
            return internals.redispatch_below_autograd(call.op, keys, args, options)
        if lists or not is_plain:
            return record(keys, args, options, None)
        if not options:
            return apply_without_options(*args)
        for name in sequences:
            if name in options:
                options[name] = tuple(options[name])
        return plain_apply(**options)(*args)

    RECORDERS[call.op] = record
    LIBRARY.impl(call.op, kernel, "Autograd", with_keyset=True)


def needs_of(ctx: Context) -> tuple[bool, ...]:
    """Whether each positional argument needs a gradient, and then more that do not."""
    return ctx.needs_input_grad + _LEFT_OUT


def register_mutation(call: type[Call]) -> None:
    """For an op that writes its first argument, and has no gradient."""

    def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> None:
        if in_dual_level():
            _refuse_tangents(call.op, args)
        if is_grad_enabled() and any_requires_grad(*args):
            raise ValueError(f"torch_hopper: {call.op} has no gradient, so call it under no_grad")
        _run_below(call, keys, args, options)
        torch.autograd.graph.increment_version(args[0])

    LIBRARY.impl(call.op, kernel, "Autograd", with_keyset=True)


def _refuse_gradient(name: object) -> NoReturn:
    raise NotImplementedError(f"torch_hopper: {name} has no gradient")


def register_no_gradient(call: type[Call]) -> None:
    """The op may run on tensors that require a gradient, but a backward through it raises."""
    register_gradient(call, lambda *_: (), lambda *_: _refuse_gradient(call.op))


class WithoutGradient(torch.autograd.Function):
    """`apply(name, compute, *inputs)` gives `compute()`, whose gradient for `inputs` raises.

    `once_differentiable` forgets a backward's saved tensors, and so drops their terms silently.
    """

    @staticmethod
    def forward(ctx: Context, name: str, compute: Callable[[], Any], *inputs: Any) -> Any:
        ctx.refused = name
        return compute()

    @staticmethod
    def backward(ctx: Context, *grads: Any) -> NoReturn:
        _refuse_gradient(ctx.refused)
