"""What a call of one of PyTorch's functions, or of one of our ops, means in a graph.

Each reader takes the function's own arguments, with nodes for tensors. It gives the result's nodes,
or None for a call that it does not know. These are the operands of the kinds that rules match:

    add, sub, mul, div, pow     left, right: nodes or numbers
    neg, rsqrt, sqrt, cast      x
    mean                        x, over its last dimension, which stays
    softmax                     x, over its last dimension
    masked                      x, where it is hidden, and whether by minus infinity
    dropout                     x, the rate
    matmul                      two batches of matrices, their product's factor, an addend or None
    activation                  x, its name
    cat, stack                  the parts, the dimension from the end
    put                         what is overwritten, the range in its last dimension, the values
    linear, mlp, norm           the block, x
    sdpa, attention             q, k, v; those of "attention" have their tokens first
    varlen                      the arguments of PyTorch's op, up to its window
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_internals import is_varlen_attention
from ..blocks import linear
from ..blocks.linear import Adapter, Linear
from ..blocks.mlp import Mlp, feed_forward
from ..blocks.norm import Norm
from ..ops.blocks.projections import FIELDS, SLOTS
from ..ops.gemm.fp8_linear import joined_fp8_linear
from ..runtime.checks import FLOATS
from ..specs.norm.kernels import MAX_WIDTH
from . import images, views
from .nodes import ALIASES, Call, Graph, Node, nodes_in

_ops = torch.ops.hopper
_DTYPES = *FLOATS, torch.complex64
_FP32_EPS = torch.finfo(torch.float32).eps
_HIDING = -1e9
"""A score this low has no weight beside any that is not filled in."""
_VIEWS = (
    "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as transpose permute movedim"
    " swapaxes t T mT narrow select expand expand_as getitem split split_with_sizes chunk unbind"
    " tensor_split"
)


def _broadcast(first: Any, second: Any) -> Any:
    if first == second:
        return first
    if len(first) < len(second):
        first, second = second, first
    sizes = list(first)
    for dim in range(-len(second), 0):
        if sizes[dim] == 1:
            sizes[dim] = second[dim]
        elif second[dim] != 1 and second[dim] != sizes[dim]:
            raise ValueError("the shapes do not broadcast")
    return torch.Size(sizes)


def _promoted(nodes: Any) -> torch.dtype:
    first, *others = [x for x in nodes if x.shape] or nodes
    dtype = first.dtype
    for other in others:
        dtype = dtype if other.dtype is dtype else torch.promote_types(dtype, other.dtype)
    return dtype


def _is_float(value: Any) -> bool:
    return type(value) is Node and value.dtype in _DTYPES


def _is_index(item: Any) -> bool:
    """One that gives a view. A node without a dtype is a size."""
    is_size = type(item) is int or (type(item) is Node and item.dtype is None)
    return is_size or item is None or item is ... or type(item) is slice


def _layers(arguments: tuple) -> list[Linear | None]:
    """The inverse of `linear.op_arguments`, without dropout."""
    slots = [arguments[FIELDS * slot : FIELDS * (slot + 1)] for slot in range(SLOTS)]
    return [
        weight and Linear(weight, bias, down and Adapter(down, up, scale))
        for weight, bias, down, up, scale in slots
    ]


class _Reader:
    def __init__(self, graph: Graph, call: Call, sources: list[Node]) -> None:
        self.graph, self.call, self.sources = graph, call, sources

    def _node(self, kind: str, operands: tuple, shape: Any, dtype: Any) -> Node:
        return self.graph.add(kind, operands, self.call, shape, dtype, self.sources)

    def _like(self, kind: str, x: Node, *rest: Any, dtype: Any = None) -> Node | None:
        if not _is_float(x):
            return None
        node = self._node(kind, (x, *rest), x.shape, dtype or x.dtype)
        node.is_contiguous = x.is_contiguous
        return node

    def view(self, x: Node, *args: Any, **keywords: Any) -> Any:
        if not _is_float(x) or "memory_format" in keywords or "dtype" in keywords:
            return None
        if args and type(args[0]) is torch.dtype:
            return None
        graph, layout = self.graph, views.replayed(self.graph, self.call)
        if isinstance(layout, Tensor):
            return self._view(self._node("view", (x,), layout.shape, x.dtype), layout)
        whole = self._node("view", (x,), None, x.dtype)
        views.set_layout(graph, whole, tuple(layout))
        parts: list[Node] = []
        for at, part in enumerate(layout):
            call = Call(operator.getitem, (whole, at), {})
            parts += (graph.add("view", (whole,), call, part.shape, x.dtype, [whole]),)
        return tuple(map(self._view, parts, layout))

    def _view(self, node: Node, layout: Tensor) -> Node:
        views.set_layout(self.graph, node, layout)
        node.requires_grad = node.operands[0].requires_grad  # `expand_as` reads only a shape
        if node.call.function not in (Tensor.contiguous, "contiguous") and node.base is not node:
            source = self.call.args[0]
            is_reshape = node.call.function in views.RESHAPES and source.is_contiguous
            node.is_contiguous = is_reshape or (node.base.is_contiguous and layout.is_contiguous())
        return node

    def contiguous(self, x: Node, **keywords: Any) -> Any:
        is_sure = x.kind in ("input", "linear", "mlp") and x.is_contiguous
        return x if is_sure and not keywords else self.view(x, **keywords)

    def getitem(self, x: Node, index: Any) -> Any:
        is_view = all(map(_is_index, index)) if type(index) is tuple else _is_index(index)
        is_sized = all(source.dtype is None for source in self.sources[1:])
        return self.view(x) if is_view and is_sized else None

    def cast(self, x: Node, dtype: Any) -> Node | None:
        if not _is_float(x) or (dtype is not x.dtype and not {x.dtype, dtype} <= {*FLOATS}):
            return None
        self.call, self.sources = Call(Tensor.to, (x, dtype), {}), [x]
        return x if dtype is x.dtype else self._like("cast", x, dtype=dtype)

    def to(self, x: Node, *args: Any, **keywords: Any) -> Node | None:
        dtype = x.dtype
        for target in (*args, *keywords.values()):
            if type(target) is Node or type(target) is torch.dtype:
                dtype = target.dtype if type(target) is Node else target
            elif target is not False and target != self.graph.device:
                return None
        return self.cast(x, dtype)

    def arithmetic(self, left: Any, right: Any, *, kind: str) -> Node | None:
        nodes: list[Node] = []
        for operand in (left, right):
            if _is_float(operand):
                nodes += (operand,)
            elif type(operand) is not float and type(operand) is not int:
                return None
        shape, dtype = _broadcast(nodes[0].shape, nodes[-1].shape), _promoted(nodes)
        if kind == "pow" or (kind == "div" and type(left) is not Node):  # autocast may widen these
            dtype = self.graph.result_dtype(self.call)
        node = self._node(kind, (left, right), shape, dtype)
        node.is_contiguous = (nodes[0] if nodes[0].shape == shape else nodes[-1]).is_contiguous
        return node

    def in_place(self, x: Node, *args: Any, function: Callable, **keywords: Any) -> Node | None:
        """The tensor holds another node from then on, which is right if it has no alias."""
        if x.kind in ("input", "other", *ALIASES) or self._has_alias(x):
            return None
        result = read(self.graph, Call(function, (x, *args), keywords), self.sources)
        if result is None or result.shape != x.shape:
            return None
        x.successor = views.cast(self.graph, result, x.dtype)
        return x.successor

    def _has_alias(self, x: Node, but: Node | None = None) -> bool:
        aliases = (user for user in x.users if user.kind in ALIASES and user.operands[0] is x)
        is_held = self.graph.is_held
        if any(user.kind == "other" for user in x.users):
            return True
        return any((is_held(y) and y is not but) or self._has_alias(y) for y in aliases)

    def widening(self, x: Node, *, kind: str) -> Node | None:
        return self._like(kind, x, dtype=self.graph.result_dtype(self.call))

    def square(self, x: Node) -> Node | None:
        return self._like("pow", x, 2, dtype=self.graph.result_dtype(self.call))

    def mean(self, x: Node, dim: Any, keepdim: bool = False) -> Node | None:
        (dim,) = dim if isinstance(dim, tuple | list) else (dim,)
        if not (_is_float(x) and keepdim and dim in (-1, len(x.shape) - 1)):
            return None
        return self._node("mean", (x,), torch.Size((*x.shape[:-1], 1)), x.dtype)

    def softmax(self, x: Node, dim: int, _stacklevel: Any = 3, dtype: Any = None) -> Node | None:
        if dim not in (-1, len(x.shape) - 1) or type(_stacklevel) is not int:
            return None
        return self._like("softmax", x, dtype=dtype or self.graph.result_dtype(self.call))

    def masked_fill(self, x: Node, mask: Node, value: Any) -> Node | None:
        is_usual = mask.dtype is torch.bool and _broadcast(x.shape, mask.shape) == x.shape
        is_low = type(value) is not Node and value <= max(_HIDING, torch.finfo(x.dtype).min)
        return self._like("masked", x, mask, value == -math.inf) if is_usual and is_low else None

    def matmul(self, a: Node, b: Node) -> Node | None:
        if len(b.shape) == 2 and len(a.shape) > 1 and a.shape[-1] == b.shape[0]:
            weight = views.same(self.graph, views.view(self.graph, Tensor.t, b))
            self.call, self.sources = Call(F.linear, (a, weight), {}), [a, weight]
            return self.linear(a, weight)
        return self._batched(a, b)

    def bmm(self, a: Node, b: Node) -> Node | None:
        return self._batched(a, b) if len(a.shape) == 3 else None

    def baddbmm(
        self, input: Node, batch1: Node, batch2: Node, *, beta: Any = 1, alpha: Any = 1
    ) -> Node | None:
        shape = torch.Size((*batch1.shape[:-1], batch2.shape[-1]))
        is_usual = {type(beta), type(alpha)} <= {int, float} and beta in (0, 1) and len(shape) == 3
        if not is_usual or _broadcast(shape, input.shape) != shape:
            return None
        return self._batched(batch1, batch2, alpha, input if beta else None)

    def _batched(self, a: Node, b: Node, factor: float = 1.0, addend: Any = None) -> Node | None:
        fits = len(a.shape) in (3, 4) and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        if not fits or (dtype := self.graph.product_dtype(*self.sources)) is None:
            return None
        shape = torch.Size((*a.shape[:-1], b.shape[-1]))
        return self._node("matmul", (a, b, factor, addend), shape, dtype)

    def activation(self, x: Node, inplace: bool = False, *, name: str) -> Node | None:
        if inplace:
            self.call = Call(self.call.function, (x,), {})
            return self.in_place(x, function=self.call.function)
        return self._like("activation", x, name)

    def gelu(self, x: Node, approximate: str = "none") -> Node | None:
        return self._like("activation", x, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])

    def dropout(self, x: Node, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
        if not 0 <= p < 1:
            return None
        return x if p == 0 or not training else None if inplace else self._like("dropout", x, p)

    def seed(self, high: int, size: Any, *, device: Any) -> Node | None:
        """As our ops draw one. A compiler orders the draws itself."""
        is_taken = size == () and device == self.graph.device and not self.graph.joins_dropout
        return self._node("seed", (), torch.Size(), torch.int64) if is_taken else None

    def join(self, tensors: Any, dim: int = 0, *, kind: str) -> Node | None:
        if not all(map(_is_float, tensors)):
            return None
        shapes = [list(x.shape) for x in tensors]
        rank = len(shapes[0]) + (kind == "stack")
        dim = range(rank)[dim]
        sizes = [1 if kind == "stack" else shape.pop(dim) for shape in shapes]
        if shapes.count(shapes[0]) != len(shapes):
            return None
        shape = torch.Size((*shapes[0][:dim], sum(sizes), *shapes[0][dim:]))
        return self._node(kind, (tuple(tensors), dim - rank), shape, _promoted(tensors))

    def new_empty(self, x: Node, *sizes: Any) -> Node | None:
        shape = views.replayed(self.graph, self.call).shape
        is_mask = self.graph.hint(shape[-1]) == 1  # as of stochastic depth, which a draw fills
        return self._node("empty", (), shape, x.dtype) if _is_float(x) and not is_mask else None

    def setitem(self, x: Node, index: Any, values: Any, through: Node | None = None) -> Any:
        """Of a new tensor, whose last dimension is filled part by part."""
        *others, part = index
        is_last = others == [...] or others == [slice(None)] * (len(x.shape) - 1)
        is_new = x.kind in ("empty", "put") and all(user.kind == "view" for user in x.users)
        if not (is_last and is_new and _is_float(values) and type(part) is slice):
            return None
        region = range(int(x.shape[-1]))[part]
        shape = torch.Size((*x.shape[:-1], len(region)))
        is_read = any(user.users for user in x.users) or self._has_alias(x, but=through)
        if is_read or _broadcast(shape, values.shape) != shape:
            return None
        call = Call(_put, (x, part, values), {})
        x.successor = self.graph.add("put", (x, region, values), call, x.shape, x.dtype)
        x.successor.is_contiguous = x.is_contiguous
        return ()

    def copy(self, part: Node, values: Node) -> Node | None:
        if part.kind != "view" or part.call.function not in (Tensor.__getitem__, operator.getitem):
            return None
        x, index = part.call.args
        if self.setitem(x, index, values, through=part) is None:
            return None
        part.successor = views.view(self.graph, operator.getitem, x.successor, index)
        return part.successor

    def as_complex(self, x: Node) -> Node | None:
        is_usual = x.dtype is torch.float32 and x.shape[-1] == 2
        return self._node("complex", (x,), x.shape[:-1], torch.complex64) if is_usual else None

    def as_real(self, x: Node) -> Node | None:
        if x.dtype is not torch.complex64 or x.kind != "mul":
            return None
        return self._node("real", (x,), torch.Size((*x.shape, 2)), torch.float32)

    def linear(self, input: Node, weight: Node, bias: Node | None = None) -> Node | None:
        (width, in_features), dtype = weight.shape, self.graph.product_dtype(*self.sources)
        fits = input.shape[-1] == in_features and (bias is None or bias.shape == (width,))
        if dtype is None or not fits:
            return None
        shape = torch.Size((*input.shape[:-1], width))
        return self._node("linear", (Linear(weight, bias), input), shape, dtype)

    def our_linear(
        self, x: Node, weight: Node, bias: Any = None, residual: Any = None, out_dtype: Any = None
    ) -> Node | None:
        return None if residual or out_dtype else self.linear(x, weight, bias)

    def _block(self, kind: str, function: Callable, block: Any, x: Node, dropout_p: float) -> Any:
        first, last = (block, block) if kind == "linear" else (block.inner[0], block.outer)
        if x.shape[-1] != first.weight.shape[1] or x.dtype not in self.graph.gemm_dtypes:
            return None
        shape = torch.Size((*x.shape[:-1], last.weight.shape[0]))
        if dropout_p:  # no rule may touch it, as a new call would draw another seed
            whole = self._node("tuple", (), None, x.dtype)
            return self.graph.item(whole, 0, (shape, x.dtype)), None
        call = Call(function, (block, x), {})
        return self.graph.add(kind, (block, x), call, shape, x.dtype, self.sources), None

    def project(
        self, x: Node, residual: Any, dropped: Any, *arguments: Any, dropout_p: float = 0.0
    ) -> Any:
        layer, second, _ = _layers(arguments)
        is_alone = not (residual or dropped or second)
        return self._block("linear", linear.apply, layer, x, dropout_p) if is_alone else None

    def fp8_linear(self, x: Node, weight: Node, bias: Any, recipe: str, *flags: Any) -> Any:
        """Its result is a matrix. A rule that joins it to more asks again whether fp8 is faster."""
        *saves, is_fast = flags
        if is_fast is not False or len(saves) != 2 or x.dtype not in self.graph.gemm_dtypes:
            return None
        layer, shape = (
            Linear(weight, bias, None, recipe, any(saves)),
            (*x.shape[:-1], weight.shape[0]),
        )
        call = Call(joined_fp8_linear, (x, [weight], bias, recipe, False), {})
        node = self.graph.add("linear", (layer, x), call, torch.Size(shape), x.dtype, self.sources)
        return views.view(self.graph, Tensor.reshape, node, -1, int(shape[-1])), None

    def grouped_mm(
        self, a: Node, b: Node, offs: Node, bias: None = None, out_dtype: None = None
    ) -> Any:
        fits = len(a.shape) == 2 and (offs.shape[0], a.shape[1]) == b.shape[:-1]
        if not fits or bias or out_dtype or a.dtype is not b.dtype or offs.dtype is not torch.int32:
            return None
        return self._node("grouped", (a, b, offs), torch.Size((a.shape[0], b.shape[2])), a.dtype)

    def mlp(
        self,
        x: Node,
        residual: Any,
        activation: str,
        saves: bool,
        *arguments: Any,
        dropout_p: float = 0.0,
    ) -> Any:
        *inner, outer = filter(None, _layers(arguments))
        block = Mlp(tuple(inner), outer, activation)
        return None if residual else self._block("mlp", feed_forward, block, x, dropout_p)

    def _norm(self, norm: Norm, x: Node, dtype: torch.dtype) -> Node | None:
        fits = all(part is None or part.shape == x.shape[-1:] for part in norm[:2])
        if not (fits and x.dtype in FLOATS and 0 < x.shape[-1] <= MAX_WIDTH and norm.eps >= 0):
            return None
        return self._node("norm", (norm, x), x.shape, dtype)

    def layer_norm(
        self,
        input: Node,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        is_centred: bool = True,
    ) -> Node | None:
        if tuple(normalized_shape) != input.shape[-1:]:
            return None
        norm = Norm(weight, bias, is_centred, eps)
        return self._norm(norm, input, self.graph.result_dtype(self.call))

    def rms_norm(
        self, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Node | None:
        eps = _FP32_EPS if eps is None else eps
        return self.layer_norm(input, normalized_shape, weight, None, eps, False)

    def our_norm(
        self,
        x: Node,
        weight: Any = None,
        bias: Any = None,
        *,
        is_centred: bool,
        eps: float | None = None,
        weight_offset: float = 0.0,
        out_dtype: Any = None,
    ) -> Node | None:
        eps = (1e-5 if is_centred else _FP32_EPS) if eps is None else eps
        if is_centred and weight_offset:
            return None
        norm = Norm(weight, bias, is_centred, eps, weight_offset)
        return self._norm(norm, x, out_dtype or x.dtype)

    def sdpa(self, *args: Any, **keywords: Any) -> Node | None:
        names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
        options = dict(zip(names, args, strict=False)) | keywords
        q, k, v = [options.pop(name) for name in names[:3]]
        fits = q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1]
        fits = fits and len(q.shape) == len(k.shape) and q.shape[-1] == k.shape[-1]
        if q.shape[-3:-2] != k.shape[-3:-2]:
            fits = fits and options.get("enable_gqa", False) and q.shape[-3] % k.shape[-3] == 0
        if not fits or (dtype := self.graph.product_dtype(q, k, v)) is None:
            return None
        shape = torch.Size((*q.shape[:-1], v.shape[-1]))
        node = self._node("sdpa", (q, k, v, options), shape, dtype)
        node.is_contiguous = q.is_contiguous
        return node

    def varlen(self, q: Node, k: Node, v: Node, *rest: Any) -> Any:
        """PyTorch's. Its last arguments differ between releases. Tensors there are a cache."""
        of_q, of_k, *options = rest
        fits = len(q.shape) == 3 and k.shape == v.shape and k.shape[2] == q.shape[2]
        fits = fits and q.shape[1] % k.shape[1] == 0 and q.dtype is k.dtype is v.dtype
        if not fits or {of_q.dtype, of_k.dtype} != {torch.int32} or nodes_in(options):
            return None
        whole, rows = self._node("varlen", (q, k, v, *rest[:7]), None, q.dtype), q.shape[1::-1]
        likes = (q.shape, q.dtype), (rows, torch.float32), (torch.Size([2]), torch.uint64)
        out, *others = [self.graph.item(whole, at, like) for at, like in enumerate(likes)]
        for other in others:
            other.requires_grad = False
        return out, *others

    def fmha(self, q: Node, k: Node, v: Node, *_: Any, **options: Any) -> Any:
        if (dtype := self.graph.product_dtype(q, k, v)) not in self.graph.gemm_dtypes:
            return None
        whole, (*batch, length, heads, _) = self._node("attention", (q, k, v), None, dtype), q.shape
        out = self.graph.item(whole, 0, (torch.Size((*q.shape[:-1], v.shape[-1])), dtype))
        return out, self.graph.item(whole, 1, (torch.Size((*batch, heads, length)), torch.float32))


def functions_named(names: str) -> list[Any]:
    """As a mode of `__torch_function__` gets them, and as Dynamo's graph has them."""
    homes = torch, Tensor, F, operator
    spellings = [spelling for name in names.split() for spelling in (name, f"__{name}__")]
    spellings = [name for name in spellings if name != "__float__"]  # that gives a number
    found = [getattr(home, name, None) for home in homes for name in spellings]
    functions = [x.__get__ if type(x) is type(Tensor.shape) else x for x in found]  # type: ignore[attr-defined]
    return [x for x in functions if callable(x)] + spellings


def _table() -> dict[Any, Callable]:
    def like(kind: str, *rest: Any) -> Callable:
        return lambda reader, x: reader._like(kind, x, *rest)

    def cast_to(dtype: torch.dtype) -> Callable:
        return lambda reader, x: reader.cast(x, dtype)

    by_names: dict[str, Callable] = {
        _VIEWS: _Reader.view,
        "contiguous": _Reader.contiguous,
        "getitem": _Reader.getitem,
        "to type_as": _Reader.to,
        "type": _Reader.cast,
        "float": cast_to(torch.float32),
        "half": cast_to(torch.float16),
        "bfloat16": cast_to(torch.bfloat16),
        "neg": like("neg"),
        "square": _Reader.square,
        "mean": _Reader.mean,
        "gelu": _Reader.gelu,
        "dropout": _Reader.dropout,
        "randint": _Reader.seed,
        "cat concat": partial(_Reader.join, kind="cat"),
        "stack": partial(_Reader.join, kind="stack"),
        "empty_like": lambda reader, x: reader._like("empty", x),
        "new_empty": _Reader.new_empty,
        "setitem": _Reader.setitem,
        "copy_": _Reader.copy,
        "view_as_complex": _Reader.as_complex,
        "view_as_real": _Reader.as_real,
        "linear": _Reader.linear,
        "layer_norm": lambda reader, *args, **named: reader.layer_norm(*args[:5], **named),
        "_grouped_mm": _Reader.grouped_mm,
        "rms_norm": _Reader.rms_norm,
        "conv1d conv2d conv3d": images.read_conv,
        "group_norm": images.read_group_norm,
        "pad": images.read_padding,
        "interpolate": images.read_scaling,
        "scaled_dot_product_attention": _Reader.sdpa,
        "softmax": _Reader.softmax,
        "matmul": _Reader.matmul,
        "bmm": _Reader.bmm,
        "baddbmm": _Reader.baddbmm,
        "masked_fill": _Reader.masked_fill,
        "masked_fill_": partial(_Reader.in_place, function=torch.masked_fill),
        "clone sigmoid tanh erf sin cos": like("pointwise"),
    }
    by_names |= {name: partial(_Reader.activation, name=name) for name in ("relu", "silu")}
    by_names |= {name: partial(_Reader.widening, kind=name) for name in ("rsqrt", "sqrt")}
    for kind, names in {"add": "", "sub": "", "mul": "", "div": "truediv", "pow": ""}.items():
        by_names[f"{kind} {names}"] = partial(_Reader.arithmetic, kind=kind)
        in_place = f"{kind}_ i{names or kind}"
        by_names[in_place] = partial(_Reader.in_place, function=getattr(torch, kind))
    table = {function: read for x, read in by_names.items() for function in functions_named(x)}
    return table | {
        Tensor.__rsub__: lambda reader, x, other: reader.arithmetic(other, x, kind="sub"),
        Tensor.__rtruediv__: lambda reader, x, other: reader.arithmetic(other, x, kind="div"),
        _ops.linear.default: _Reader.our_linear,
        _ops._project.default: _Reader.project,
        _ops._fp8_linear.default: _Reader.fp8_linear,
        _ops._gated_mlp.default: _Reader.mlp,
        _ops.rms_norm.default: partial(_Reader.our_norm, is_centred=False),
        _ops.layer_norm.default: partial(_Reader.our_norm, is_centred=True),
        _ops.fmha.default: _Reader.fmha,
        _ops.fmha_varlen.default: _Reader.fmha,
    }


def _put(x: Tensor, part: slice, values: Tensor) -> Tensor:
    x[..., part] = values
    return x


READERS = _table()
HEAVY = {*functions_named("linear layer_norm rms_norm scaled_dot_product_attention _grouped_mm")}
HEAVY |= {*functions_named("conv1d conv2d conv3d group_norm")}
HEAVY |= {function for function in READERS if type(function) is type(_ops.fmha.default)}
"""The functions that our kernels stand in for."""


def is_known(function: Any) -> bool:
    if function not in READERS and is_varlen_attention(function):
        READERS[function] = _Reader.varlen
    return function in READERS


def read(graph: Graph, call: Call, sources: list[Node]) -> Any:
    """None also for a call that PyTorch would refuse, which is then left to do so."""
    try:
        return READERS[call.function](_Reader(graph, call, sources), *call.args, **call.keywords)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
