"""Plans that keep their weights' 8-bit copies from one micro-batch to the next.

The host cannot know that a weight is unchanged: a write through `.data`, FSDP2's gather, a foreign
kernel and a CUDA graph raise no version. So the quantiser still reads the weight, and compares
each tile's digest with the one that it kept. It converts and writes only the tiles that differ,
and the results have the same bits with a kept copy as without.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, compress, count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .. import _torch_internals as internals
from ..specs.quantize.kernels import Quantize
from .plan import Plan, plan_of
from .recorder import Address, with_arguments
from .recording import Buffer, KernelLaunch, Layout, Recording, TorchOp, View, leaves

_COPIES: WeakKeyDictionary[Any, dict[int, tuple[tuple, list[Tensor]]]] = WeakKeyDictionary()
"""By a weight's storage and offset: what its copy is made for, and that copy's tensors."""


class _Quantization(NamedTuple):
    """Of one weight, or of a few that are joined."""

    event: int
    place: int
    """Of the first weight among the arguments."""
    buffers: list[Buffer]
    """The transpose, which a graph saves; the other results; and the digests."""
    layouts: tuple[Layout, ...]


def _quantizations(recording: Recording) -> list[_Quantization]:
    events, found = recording.events, []
    of_pytorch = {view.buffer for x in events if isinstance(x, TorchOp) for view in x.views}
    in_part = {view.buffer for view in leaves(recording.outputs, View) if not view.is_whole}
    for index, event in enumerate(events):
        spec: Any = event.spec if isinstance(event, KernelLaunch) else None
        if not (spec and spec.kind == Quantize.kind and spec.is_one_pass and spec.batches == 1):
            continue
        is_weight = spec.plain.rows_share_scale and spec.source.buffer in recording.inputs
        if is_weight and spec.transposed.data:
            buffers = [x.buffer for y in (spec.transposed, spec.plain) for x in (y.data, y.scales)]
            layout = Layout((spec.digest_bytes,), (1,), torch.uint8)
            buffers.append(Buffer(layout, spec.digest_bytes, 0))
            if (of_pytorch | in_part).isdisjoint(buffers):
                place = recording.inputs[spec.source.buffer]
                found.append(_Quantization(index, place, buffers, tuple(x.layout for x in buffers)))
    return found


def _has_room(weight: Tensor, size: int) -> bool:
    """Half of the GPU stays free, as the optimizer may have yet to make its state."""
    free, total = torch.cuda.mem_get_info(weight.device) if weight.is_cuda else (size, 0)
    return 2 * (free - size) >= total


def _new_copy(weight: Tensor, buffers: list[Buffer]) -> list[Tensor]:
    if not _has_room(weight, sum(buffer.size for buffer in buffers)):
        return []
    tensors = [weight.new_empty_strided(*x.layout[:2], dtype=x.layout.dtype) for x in buffers]
    tensors[-1].zero_()
    return tensors


def _borrow(weight: Tensor, quantization: _Quantization) -> list[Tensor]:
    """The weight's copy, which it gets when a forward first finds it with a gradient.

    Nothing while a graph still holds that, as its backward must see the weight of its own forward.
    """
    storage = weight.untyped_storage()
    if (copies := _COPIES.get(storage)) is None:
        if not weight.is_leaf or weight.grad is None:
            return []
        copies = _COPIES[storage] = {}
    stream = weight.is_cuda and internals.current_stream_handle(weight.get_device())
    offset, signature = int(weight.storage_offset()), (stream, weight.dtype, quantization.layouts)
    if offset not in copies or copies[offset][0] != signature:
        copies[offset] = signature, _new_copy(weight, quantization.buffers)
    tensors = copies[offset][1]
    is_free = tensors and not internals.shares_storage(tensors[0])
    return [tensors[0].detach(), *tensors[1:]] if is_free else []


def drop_copies(weights: Iterable[Tensor]) -> None:
    """Frees those that these weights have."""
    for weight in weights:
        if type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided:
            _COPIES.pop(weight.untyped_storage(), None)


def plan_with_kept_weights(recording: Recording, is_aligned: bool) -> Plan:
    """As `plan_of`, for the forward of an autograd node."""
    usual, quantizations = plan_of(recording, is_aligned), _quantizations(recording)
    if not quantizations:
        return usual

    @cache
    def keeping(is_kept: tuple[bool, ...], arguments: int) -> Plan:
        """After so many `arguments`, it takes the tensors of each copy."""
        inputs, events = dict(recording.inputs), list(recording.events)
        for index, _, buffers, _ in compress(quantizations, is_kept):
            launch: Any = events[index]
            digests: Any = Address(0, buffers[-1])
            events[index] = with_arguments(launch, replace(launch.spec, digests=digests))
            inputs.update(zip(buffers, count(arguments), strict=False))
            arguments += len(buffers)
        return plan_of(replace(recording, inputs=inputs, events=events), is_aligned)

    def run(args: Sequence[Any]) -> Any:
        if recording.device.type == "cuda" and internals.is_capturing():  # it may outlive a copy
            return usual(args)
        copies = [_borrow(args[each.place], each) for each in quantizations]
        if not any(copies):
            return usual(args)
        return keeping(tuple(map(bool, copies)), len(args))([*args, *chain(*copies)])

    return run
