"""Registers gradients directly at the dispatch key.

`torch.library.register_autograd` costs three times the host time on ops with many arguments.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import DispatchKey, DispatchKeySet, Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual

from .. import _torch_internals as internals
from .._torch_internals import any_requires_grad, are_transforms_active, in_dual_level
from ..runtime.declarations import LIBRARY
from ..runtime.op import Call
from .planned_backward import planned

Context = Any
Needs = Any
"""Has an attribute for each positional argument: whether it needs a gradient."""
Gradients = dict[str, Any]
"""By the argument's name. One that is left out has none."""
_PLAIN_CUDA = DispatchKeySet(DispatchKey.CUDA).add(DispatchKey.AutogradCUDA).raw_repr()
_bits_of = DispatchKeySet.raw_repr


class _Needs:
    def __init__(self, names: Sequence[str], flags: Iterable[Any]) -> None:
        # The dispatcher leaves out the last arguments where they have their default.
        vars(self).update(zip(names, chain(flags, repeat(False)), strict=False))


def _run_below(call: type[Call], keys: DispatchKeySet, args: tuple, options: dict[str, Any]) -> Any:
    # No tensor needs a gradient here, so plain ones can skip a second trip through the dispatcher.
    if _bits_of(keys) == _PLAIN_CUDA:
        return call.run_kernels(args, options)
    return internals.redispatch_below_autograd(call.op, keys, args, options)


def _refuse_tangents(op: Any, args: tuple) -> None:
    tensors = filter(torch.is_tensor, internals.tree_leaves(args))
    if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(f"torch_hopper: {op} has no gradient in forward mode (jvp)")


def _in_order(names: list[str], backward: Callable[..., Gradients], lists: bool) -> Callable:
    """`backward` as autograd calls it. It takes more Nones than the node has inputs."""
    absent, needs_of = dict.fromkeys([*names, "the keys"]), cache(partial(_Needs, names))

    def of_tensors(ctx: Context, *grads: Tensor | None) -> tuple:
        return tuple((absent | backward(ctx, needs_of(ctx.needs_input_grad), *grads)).values())

    @lru_cache(maxsize=256)
    def needs_of_lists(flags: tuple[bool, ...], length: int) -> Needs:
        return _Needs(names, (flags[at : at + length] for at in range(0, len(flags), length)))

    def of_lists(ctx: Context, *grads: Tensor | None) -> tuple:
        gradients = backward(ctx, needs_of_lists(ctx.needs_input_grad, len(grads)), *grads)
        return *chain(*[gradients[name] for name in names]), None

    return of_lists if lists else of_tensors


def register_gradient(
    call: type[Call],
    save: Callable[..., tuple] | None,
    backward: Callable[..., Gradients],
    is_pure: bool = False,
) -> None:
    """`save(ctx, outputs, *args)` returns the tensors to keep. Without it, the given ones are kept.

    `save` repeats the op's defaults. Each of its steps adds to a call's host time, so it leaves
    what it can to `backward(ctx, needs, *grads)`. Both find the options in `ctx.options`.

    An op may take two lists and return one, all as long. Then its needs and gradients are lists.
    A backward that `is_pure` runs from one plan: see `planned_backward.py`.
    """
    arguments, run_kernels = internals.schema_of(call.op).arguments, call.run_kernels
    lists = isinstance(arguments[0].type, torch.ListType)
    sequences = [a.name for a in arguments if a.kwarg_only and isinstance(a.type, torch.ListType)]
    ordered_backward = _in_order(internals.positional_names(call.op), backward, lists)
    ordered_backward = planned(ordered_backward) if is_pure else ordered_backward

    def forward(ctx: Context, *inputs: Any) -> Any:
        keys, args, ctx.options, has_master = inputs[-1]
        if has_master:
            ctx.has_master = True
        if are_transforms_active():
            with internals.outer_transforms_recording():
                outputs = _run_below(call, keys, args, ctx.options)
        else:
            outputs = _run_below(call, keys, args, ctx.options)
        if lists:
            args, outputs = inputs[:-1], tuple(outputs)
        ctx.to_save = save(ctx, outputs, *args) if save else args
        return outputs

    def apply_of(body: Callable, options: dict[str, Any]) -> Callable:
        # Most calls keep these defaults, which spares their context a dict. The engine calls the
        # context's `apply`, which would first look for the backward.
        defaults = {"options": options, "has_master": False, "apply": ordered_backward}
        return internals.bare_apply(f"Hopper{call.__name__}", body, ordered_backward, **defaults)

    @lru_cache(maxsize=256)
    def plain_apply(**options: Any) -> Callable:
        """For plain CUDA tensors. The options are in the node's type, as each input costs time."""

        def plain_forward(ctx: Context, *args: Any) -> Any:
            outputs = run_kernels(args, options)
            ctx.to_save = save(ctx, outputs, *args) if save else args
            return outputs

        return apply_of(plain_forward, options)

    apply, apply_without_options = apply_of(forward, {}), plain_apply()

    def record(keys: DispatchKeySet, args: tuple, options: dict, with_master: Any = None) -> Any:
        """Runs the op on `args`. The node's inputs are those too, or else `with_master`."""
        inputs = with_master or ((*args[0], *args[1]) if lists else args)
        rest = keys, args, options, with_master is not None
        if are_transforms_active():
            with internals.enable_single_level_autograd_function():
                outputs = apply(*inputs, rest)
        else:
            outputs = apply(*inputs, rest)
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
            return record(keys, args, options)
        if not options:
            return apply_without_options(*args)
        for name in sequences:
            if name in options:
                options[name] = tuple(options[name])
        return plain_apply(**options)(*args)

    call.record = record
    LIBRARY.impl(call.op, kernel, "Autograd", with_keyset=True)


def register_mutation(call: type[Call]) -> None:
    """For an op that writes arguments, and has no gradient."""
    arguments = internals.schema_of(call.op).arguments
    written = [i for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
    written_of = itemgetter(*written)

    def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> None:
        if in_dual_level():
            _refuse_tangents(call.op, args)
        if is_grad_enabled() and any_requires_grad(*args):
            raise ValueError(f"torch_hopper: {call.op} has no gradient, so call it under no_grad")
        _run_below(call, keys, args, options)
        torch.autograd.graph.increment_version(written_of(args))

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
