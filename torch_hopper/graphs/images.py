"""Convolutions and group norms, with the activation and the residual behind them.

Ours give images with their channels last, and those stay so from one op to the next. Where code
that we do not see would find another layout than PyTorch's, a copy restores that.

    conv          x, weight, bias, the window's options
    group_norm    x, weight, bias, groups, eps
    padded        x, and the zeros around it as a window has them, or None for other padding
    scaled        x, and how often each pixel is repeated in each dimension, or None if that varies
    image         one of ours
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..blocks import images
from ..functional.conv import group_norm
from ..ops.conv.conv import convolve, output_size, window_of
from ..ops.conv.images import channels_last
from ..ops.conv.upsampled import UpsampledConv, adjoint_padding
from ..runtime.checks import FLOATS
from . import views
from .nodes import Call, Graph, Node

_OWN_LAYOUT = "conv", "group_norm", "image", "linear", "mlp", "norm"
"""The layout of their input does not show in their result, or they restore that themselves."""
_EXACT_SCALES = 1, 2, 4, 8
"""PyTorch multiplies an index by the scale's reciprocal, in fp32."""
_FARTHEST = 4
"""So many calls may lie between two of our ops, for the second to count on the first's layout."""


def _is_channels_last(graph: Graph, node: Node) -> bool:
    """Whether PyTorch's result would be."""
    if node.kind == "input" or node.is_contiguous or len(node.shape) < 4:
        return node.is_channels_last
    if node.kind == "view" and (same := views.same(graph, node)) is node:
        return node.base.is_contiguous and graph.hint(node.layout.stride(1)) == 1
    earlier = [same] if node.kind == "view" else [x for x in node.sources if x.shape == node.shape]
    return node.is_channels_last or any(_is_channels_last(graph, x) for x in earlier[:1])


def _arrives_channels_last(graph: Graph, node: Node, distance: int = 0) -> bool:
    """Whether it does once our ops are in place."""
    node = views.same(graph, node)
    if node.kind == "image" or _is_channels_last(graph, node):
        return True
    nearer = (x for x in node.sources if len(x.shape or ()) > 2)
    is_near = distance < _FARTHEST
    return is_near and any(_arrives_channels_last(graph, x, distance + 1) for x in nearer)


def _image(reader: Any, kind: str, operands: tuple, shape: Any, dtype: Any, is_last: bool) -> Node:
    node = reader.graph.add(kind, operands, reader.call, torch.Size(shape), dtype, reader.sources)
    node.is_channels_last, node.is_contiguous = is_last, not is_last
    return node


def _dtype_of(reader: Any, x: Node, *arguments: Any) -> torch.dtype:
    """Of the call's result. Autocast may widen it."""
    probe = Node("input", (), None, [], (1, 1), x.dtype)
    return reader.graph.result_dtype(Call(reader.call.function, (probe, *arguments), {}))


def read_conv(
    reader: Any,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node | None:
    graph, (filters, channels, *taps) = reader.graph, map(int, weight.shape)
    rank, dtype = len(taps), graph.product_dtype(*reader.sources)
    fits = len(input.shape) == rank + 2 and input.shape[1] == channels
    fits = fits and reader.call.function.__name__ == f"conv{rank}d"
    if not fits or groups != 1 or dtype is None or (bias and bias.shape != weight.shape[:1]):
        return None
    window = window_of(taps, stride, padding, dilation)
    strides, paddings, dilations = window.values()
    given = input.shape[2:], taps, strides, paddings[:rank], paddings[rank:], dilations
    sizes = list(map(output_size, *given))
    if min(map(graph.hint, sizes)) < 1:
        return None
    is_last = rank > 1 and any(_is_channels_last(graph, x) for x in (input, weight))
    shape = input.shape[0], filters, *sizes
    return _image(reader, "conv", (input, weight, bias, window), shape, dtype, is_last)


def read_group_norm(
    reader: Any,
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> Node | None:
    fits = all(x is None or x.shape == input.shape[1:2] for x in (weight, bias))
    if not (fits and input.dtype in FLOATS and num_groups > 0 and eps >= 0):
        return None
    if input.shape[1] % num_groups != 0:
        return None
    is_last = reader.graph.device.type == "cpu" and _is_channels_last(reader.graph, input)
    operands, dtype = (input, weight, bias, num_groups, eps), _dtype_of(reader, input, 1)
    return _image(reader, "group_norm", operands, input.shape, dtype, is_last)


def read_padding(
    reader: Any, x: Node, pad: Any, mode: str = "constant", value: Any = None
) -> Node | None:
    if len(x.shape) < 4 or x.dtype not in FLOATS or mode != "constant":
        return None
    shape, spatial = views.replayed(reader.graph, reader.call).shape, 2 * (len(x.shape) - 2)
    is_usual = not value and len(pad) <= spatial and all(type(n) is int and n >= 0 for n in pad)
    sides = [*pad, *[0] * (spatial - len(pad))]
    zeros = sides[-2::-2] + sides[::-2] if is_usual else None
    return _image(reader, "padded", (x, zeros), shape, x.dtype, _is_channels_last(reader.graph, x))


def read_scaling(
    reader: Any,
    x: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *_: Any,
    **__: Any,
) -> Node | None:
    if len(x.shape) < 4 or x.dtype not in FLOATS or mode != "nearest":
        return None
    graph, shape = reader.graph, views.replayed(reader.graph, reader.call).shape
    sizes = list(zip(x.shape[2:], shape[2:], strict=True))
    scale = [graph.hint(new) // graph.hint(old) for old, new in sizes]
    given = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * len(scale)
    is_even = all(
        n in _EXACT_SCALES and factor in (None, n) and new == n * old
        for n, factor, (old, new) in zip(scale, given, sizes, strict=True)
    )
    operands, dtype = (x, scale if is_even else None), _dtype_of(reader, x, 1)
    return _image(reader, "scaled", operands, shape, dtype, _is_channels_last(graph, x))


def _shows_layout(node: Node) -> bool:
    """Whether code that we do not see gets it, or something that takes its layout from it."""
    seen, pending = {node}, [node]
    while pending:
        if (node := pending.pop()).is_kept or node.kind == "other":
            return True
        pending += (found := {x for x in node.users if x.kind not in _OWN_LAYOUT} - seen)
        seen |= found
    return False


def _replace(graph: Graph, old: Node, new: Node) -> bool:
    is_last = _is_channels_last(graph, old)  # which its new sources would no longer tell
    old.is_channels_last, old.is_contiguous = is_last, not is_last
    if not is_last and _shows_layout(old):
        new = views.view(graph, Tensor.contiguous, new)
    return graph.replace({old: new})


def _fuse(graph: Graph, old: Node, dtype: Any, function: Any, *operands: Any) -> bool:
    """It reads past the copies that restore a layout, unless the user holds one."""
    earliest = [views.same(graph, x) for x in operands]
    earliest = [
        y if type(y) is Node and y.dtype is x.dtype else x
        for x, y in zip(operands, earliest, strict=True)
    ]
    return any(
        _replace(graph, old, graph.call("image", (old.shape, dtype), function, *given))
        for given in (earliest, operands)
    )


def _only_user(node: Node, *kinds: str) -> Any:
    is_alone = not node.is_kept and len(node.users) == 1
    return node.users[0] if is_alone and node.users[0].kind in kinds else None


def _activated(node: Node) -> tuple[Node, str]:
    """Its activation and that one's name, or else itself."""
    user = _only_user(node, "activation")
    return (user, user.operands[1]) if user else (node, "none")


def _with_residual(node: Node) -> tuple[Node, Node | None]:
    """Its sum with a tensor like it and that tensor, or else itself."""
    total = _only_user(node, "add")
    other = total and total.operands[total.operands[0] is node]
    if type(other) is not Node or (other.shape, other.dtype) != (node.shape, node.dtype):
        return node, None
    scaled = _only_user(total, "mul", "div")
    return scaled if scaled and scaled.operands == (total, 1) else total, other


def _is_patch_embedding(weight: Sequence[int], window: Any) -> bool:
    return images.is_patch_embedding(weight, window["stride"], window["padding"])


def _is_faster(graph: Graph, conv: Node, is_channels_last: bool) -> bool:
    _, weight, _, window = conv.operands
    shape = list(map(graph.hint, weight.shape))
    is_large = math.prod(map(graph.hint, conv.shape)) >= images.LEAST_OUTPUTS
    suits = _is_patch_embedding(shape, window) or (is_channels_last and images.fills_blocks(shape))
    return suits and is_large and conv.dtype in graph.gemm_dtypes


def _conv(x: Tensor, weight: Tensor, bias: Any, residual: Any, window: Any, name: str) -> Tensor:
    """Made here, a copy serves the backward too, and a compiler can fuse it."""
    if not _is_patch_embedding(weight.shape, window):
        x, weight = channels_last(x), channels_last(weight)
    residual = None if residual is None else channels_last(residual)
    return convolve(x, weight, bias, residual, window, name)


def _upsampled_conv(x: Tensor, weight: Tensor, bias: Any, scale: Any, padding: Any) -> Tensor:
    return UpsampledConv.op(channels_last(x), weight, bias, scale=scale, padding=padding)


def _group_norm(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, name: str) -> Tensor:
    return group_norm(channels_last(x), weight, bias, groups=groups, eps=eps, activation=name)


def _fuse_scaling(graph: Graph, conv: Node) -> bool:
    x, weight, bias, window = conv.operands
    scaled = views.of_kind(graph, x, "scaled")
    if not scaled or not scaled.operands[1] or {*window["stride"], *window["dilation"]} != {1}:
        return False
    (small, scale), padding = scaled.operands, window["padding"]
    # Each pixel within a scale is a launch of its own.
    is_large = math.prod(map(graph.hint, conv.shape)) >= math.prod(scale) * images.LEAST_OUTPUTS
    fits = is_large and min(adjoint_padding(list(map(int, weight.shape[2:])), padding)) >= 0
    fits = fits and graph.product_dtype(small, weight) is conv.dtype
    return fits and _fuse(
        graph, conv, conv.dtype, _upsampled_conv, small, weight, bias, scale, padding
    )


def _inputs(graph: Graph, conv: Node) -> Iterator[tuple[Node, Any]]:
    """Each with its window. The first may be the image before it was padded with zeros."""
    x, weight, _, window = conv.operands
    padded = x.kind == "padded" and x.operands[1]
    if padded and not _is_patch_embedding(list(map(graph.hint, weight.shape)), window):
        padding = list(map(operator.add, window["padding"], x.operands[1]))
        yield x.operands[0], window | {"padding": padding}
    yield x, window


def _fuse_conv(graph: Graph, node: Node) -> bool:
    x, weight, bias, _ = node.operands
    if not _is_faster(graph, node, node.is_channels_last or _arrives_channels_last(graph, x)):
        return False
    last, activation = _activated(node)
    last, residual = _with_residual(last)
    return _fuse_scaling(graph, node) or any(
        _fuse(graph, last, node.dtype, _conv, source, weight, bias, residual, window, activation)
        for source, window in _inputs(graph, node)
    )


def _fuse_group_norm(graph: Graph, node: Node) -> bool:
    x, (last, activation) = node.operands[0], _activated(node)
    convs = [user for user in last.users if user.kind == "conv" and user.operands[0] is last]
    is_large = math.prod(map(graph.hint, x.shape)) >= images.LEAST_OUTPUTS
    wins = any(_is_faster(graph, conv, is_channels_last=True) for conv in convs)
    wins = wins or (is_large and _arrives_channels_last(graph, x))
    # Under autocast PyTorch's result is fp32, which a convolution rounds again.
    is_rounded = not last.is_kept and all(y in convs and y.dtype is x.dtype for y in last.users)
    is_alike = last.dtype is x.dtype or is_rounded
    return (
        wins and is_alike and _fuse(graph, last, x.dtype, _group_norm, *node.operands, activation)
    )


def fuse_image(graph: Graph, node: Node) -> None:
    """One rule for both kinds, as each looks at the layout that the calls before it leave."""
    if (_fuse_conv if node.kind == "conv" else _fuse_group_norm)(graph, node):
        return
    if graph.is_changed and not node.is_channels_last and _shows_layout(node):
        _replace(
            graph, node, graph.add(node.kind, node.operands, node.call, node.shape, node.dtype)
        )
