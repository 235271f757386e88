"""The mask that travels through a transformers model, from its mask function to its layers."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_internals import tree_map_only
from ...blocks.length_buckets import Lengthening
from ...functional.described_attention import filled_slots


class Sizes(NamedTuple):
    """Of a call of attention, or of those that a mask was made for."""

    batch: int
    queries: int
    keys: int
    dtype: torch.dtype
    device: torch.device


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at its values now."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class HopperMask:
    """A band round the diagonal, aligned to the bottom right. One serves a whole forward.

    Our attention reads the fields. To any other code it acts as the additive tensor that eager
    attention would have got, because models slice their masks and add them to scores of their own.

    It is no dataclass, because FSDP2 copies those for each layer, which would lose `bounds`.
    """

    ndim = 4
    """`generate` hands a finished mask to the model, which leaves one of this rank as it is."""

    def __init__(
        self,
        sizes: Sizes,
        *,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        keys: int | None = None,
        bias: Tensor | None = None,
        may_be_packed: bool = False,
        starts: Tensor | None = None,
        filled: Tensor | None = None,
        yields_under: tuple[str, ...] = (),
        chunk: int = 0,
    ) -> None:
        self.shape = sizes.batch, 1, sizes.queries, sizes.keys
        self.dtype, self.device = sizes.dtype, sizes.device
        self.causal, self.window_size, self.may_be_packed = causal, window_size, may_be_packed
        self.keys = sizes.keys if keys is None else keys
        """A static cache passes its whole buffer, of which this many slots are filled."""
        self.bias = bias
        """What the band does not say, such as padding, in the form that `fmha` takes."""
        self.starts = starts
        """[batch, length - 1], True where the next token starts a document."""
        self.filled = filled
        """[batch], int32: how many of the keys one query sees, where only the device knows it."""
        self.yields_under = yields_under
        """The implementations under which a layer's `is_causal` may overrule `causal`. Only a mask
        whose bias is mere padding has any."""
        self.chunk = chunk
        """If not 0, the bias is causal within chunks of this many tokens, and no more."""
        self.bounds: Tensor | None = None
        """The documents as `cu_seqlens`, once a layer has needed them."""
        self.lengthening: Lengthening | None = None
        self._has_only_ones: bool | None = None if yields_under and bias is not None else False
        self._opposite: HopperMask | None = None
        self._moved: dict[torch.device, HopperMask] = {}

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.shape[0], self.shape[2], self.shape[3], self.dtype, self.device)

    def fits(self, sizes: Sizes) -> bool:
        batch, _, queries, keys = self.shape
        has_band = self.causal or self.window_size != (-1, -1)
        has_rows = self.starts is not None or self.filled is not None
        if keys != sizes.keys or (has_rows and batch != sizes.batch):
            return False
        return queries == sizes.queries or not (has_band or has_rows)

    def has_only_ones(self) -> bool | None:
        """Whether the bias is a padding mask that hides nothing; None where the host cannot look.

        Only the first call waits for the device.
        """
        if self._has_only_ones is None and self.bias is not None and can_read(self.bias):
            self._has_only_ones = bool(self.bias.all())
        return self._has_only_ones

    def opposite(self) -> "HopperMask":
        """Bidirectional if this one is causal, and the other way round."""
        if self._opposite is not None:
            return self._opposite
        left = self.window_size[0]
        opposite = HopperMask(
            self.sizes,
            causal=not self.causal,
            window_size=(left, left if self.causal else -1),
            keys=self.keys,
            bias=self.bias,
            may_be_packed=self.may_be_packed,
            starts=self.starts,
            yields_under=self.yields_under,
        )
        opposite.bounds = self.bounds
        if not torch.compiler.is_compiling():
            self._opposite = opposite
        return opposite

    def to(self, *args: Any, **keywords: Any) -> "HopperMask | Tensor":
        """As `Tensor.to`. accelerate calls it for each layer, so a device's layers share a copy."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **keywords)
        if target.dtype != self.dtype:
            return self.as_tensor().to(*args, **keywords)
        if target.device == self.device:
            return self
        if target.device not in self._moved:
            moved = object.__new__(HopperMask)
            fields = tree_map_only(Tensor, lambda t: t.to(target.device), vars(self))
            vars(moved).update(fields, device=target.device, _opposite=None, _moved={})
            self._moved[target.device] = moved
        return self._moved[target.device]

    def count_documents(self, starts: Tensor) -> Tensor:
        """Gives `bounds`. Only the first call waits for the device."""
        if self.bounds is None:
            self.bounds = bounds_of(starts, int(starts.sum()))
        return self.bounds

    def visible(self) -> Tensor:
        """Bool. It broadcasts to [batch, 1, queries, `keys`]."""
        if self.filled is not None:
            return filled_slots(self.filled, self.keys)
        queries, (left, right) = self.shape[2], self.window_size
        visible = torch.ones(queries, self.keys, dtype=torch.bool, device=self.device)
        if self.causal or right >= 0:
            visible = visible.tril(self.keys - queries + (0 if self.causal else right))
        if left >= 0:
            visible = visible.triu(self.keys - queries - left)
        if self.bias is not None:
            visible = visible & self.bias
        return visible if self.starts is None else visible & same_document(self.starts)

    def as_tensor(self) -> Tensor:
        if not torch.compiler.is_compiling():
            warnings.warn(
                "torch_hopper: the model works on its attention mask, which is therefore built in"
                " full. Layers with attention code of their own do not run our kernels.",
                stacklevel=1,
            )
        hidden = ~torch.nn.functional.pad(self.visible(), (0, self.shape[3] - self.keys))
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill(hidden, torch.finfo(self.dtype).min)

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "HopperMask":
        return self

    def __getattr__(self, name: str) -> Any:
        # An edit in place would be lost, since the tensor is not kept.
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f'HopperMask has no {name}; use attn_implementation="eager"')
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        args, keywords = tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return function(*args, **keywords)


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda mask, *operands: getattr(mask.as_tensor(), name)(*operands)


# Python looks operators up on the class, past `__getattr__`.
_ARITHMETIC = "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg"
for _name in ("getitem", *_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(HopperMask, f"__{_name}__", _operator(f"__{_name}__"))


def same_document(starts: Tensor) -> Tensor:
    """[batch, 1, length, length]."""
    documents = torch.nn.functional.pad(starts, (1, 0)).cumsum(1)
    return documents[:, None, :, None] == documents[:, None, None, :]


def bounds_of(starts: Tensor, further: int) -> Tensor:
    """With room for `further` documents beyond one a row."""
    numbers = torch.nn.functional.pad(starts, (1, 0), value=True).flatten().cumsum(0)
    # A number that no document has is found at the end, which makes an empty sequence.
    wanted = torch.arange(1, starts.shape[0] + further + 2, device=numbers.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)
