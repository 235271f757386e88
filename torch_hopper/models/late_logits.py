"""A tensor that gets its memory and its values when an op first needs them."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .logit_formula import unavailable

_aten = torch.ops.aten
_NO_MEMORY = str(
    unavailable("native code has taken their address before that", "Pass logits.contiguous().")
)
_READ_MEMORY = {
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.apply_, Tensor.map_, Tensor.map2_),
    *(Tensor.__reduce_ex__, Tensor.__deepcopy__),
}
"""They go past the dispatcher, and take plain tensors only."""
_GIVE_ADDRESS = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_),
    *(Tensor.__dlpack__, Tensor.__cuda_array_interface__.__get__, Tensor.contiguous),
    *(Tensor.is_shared, getattr(Tensor, "const_data_ptr", None)),
}
"""They give out the memory, or come just before native code takes it."""
_ASK_FOR_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_UNDISPATCHED = {*_READ_MEMORY, *_GIVE_ADDRESS, *_ASK_FOR_GRADIENT, _SET_DATA}


def _only_marks_backward(hook: Callable) -> bool:
    """FSDP hooks every output, to learn that a backward has begun. It reads no gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith("torch.distributed.")


class _Pending:
    """Some logits and their late copies. The first use of any fills all that are still alive."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute, self._tensors = compute, list[weakref.ref]()

    def new_tensor(self, shape: Any, dtype: torch.dtype, device: torch.device) -> "LateLogits":
        late = internals.wrapper_tensor(LateLogits, shape, dtype, device)
        internals.refuse_reading(late, _NO_MEMORY)
        late._pending = self
        self._tensors.append(weakref.ref(late))
        return late

    def fill(self) -> None:
        # Whatever mode the first use is in, later ones may be in any other.
        normal = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        with internals.outside_tracing(), normal, torch.no_grad():
            values = self._compute().contiguous().detach()
            tensors = [late for reference in self._tensors if (late := reference()) is not None]
            copies = [values.to(late.dtype, copy=i > 0) for i, late in enumerate(tensors)]
        for late, copy in zip(tensors, copies, strict=True):
            if late._pending is self:
                late._dense, late._pending = copy, None
                late._share_memory_and_shape()


class LateLogits(Tensor):
    """Autograd works above the dispatcher's call of this class, and so sees an ordinary tensor."""

    _pending: _Pending | None = None
    _dense: Tensor
    on_watched: Callable[[], None] | None = None
    """Called when something asks to see this tensor's gradient."""

    @staticmethod
    def of(compute: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: Any) -> Any:
        return _Pending(compute).new_tensor(shape, dtype, device)

    @property
    def dense(self) -> Tensor:
        """The values, as a plain tensor without a history. This one shares their memory."""
        if self._pending is not None:
            self._pending.fill()
        return self._dense

    def _share_memory_and_shape(self) -> None:
        if type(self._dense) is Tensor:  # and not one that the compiler traces with
            with internals.without_torch_function(), internals.without_torch_dispatch():
                self.data = self._dense

    def _late_copy(self, op: Any, options: dict[str, Any]) -> Tensor | None:
        """For the copies that wrappers make of every output. Other copies are meant to be read.

        accelerate and FSDP widen, and DDP clones inside an autograd function.
        """
        if self._pending is None or options.keys() - {"dtype"}:
            return None
        dtype = options.get("dtype", self.dtype)
        is_wider = dtype in (torch.float32, torch.float64) and dtype.itemsize > self.dtype.itemsize
        widens = op is _aten._to_copy.default and is_wider and torch.is_grad_enabled()
        if widens or (op is _aten.clone.default and internals.is_in_autograd_function()):
            return self._pending.new_tensor(self.shape, dtype, self.device)
        return None

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        options = kwargs or {}
        if len(args) == 1 and type(args[0]) is cls:
            copy = args[0]._late_copy(op, options)
            if copy is not None:
                return copy
        dense_args, dense_options = internals.tree_map_only(cls, lambda x: x.dense, (args, options))
        result = op(*dense_args, **dense_options)
        if internals.schema_of(op).is_mutable:  # it may reshape, as `squeeze_` and `out=` do
            internals.tree_map_only(cls, cls._share_memory_and_shape, (args, options))
        return result

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        """For the few uses that the dispatcher does not see."""
        if function in _UNDISPATCHED:
            return _run_undispatched(function, args, kwargs)
        if all(issubclass(cls, kind) for kind in types):
            return _run(function, args, kwargs)
        args, options = _as_plain_views((args, kwargs or {}))  # and the other subclass decides
        return function(*args, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        try:
            return repr(_as_plain_views(self))
        except RuntimeError:  # printing a model's outputs must not stop a run
            return f"LateLogits(shape={list(self.shape)}, dtype={self.dtype}, never computed)"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """A compiled function that is given this tensor runs on its values."""
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict, _: None, shape: Any, strides: Any) -> Tensor:
        dense = inner["dense"]
        late = internals.wrapper_tensor(
            LateLogits, shape, dense.dtype, dense.device, strides=strides
        )
        late._dense = dense
        return late


def _as_plain_views(tree: Any) -> Any:
    return internals.tree_map_only(LateLogits, _aten.alias.default, tree)


def _run(function: Callable, args: tuple, kwargs: dict | None) -> Any:
    """As for plain tensors."""
    return Tensor.__torch_function__(function, (), args, kwargs)


@internals.never_compiled
def _run_undispatched(function: Callable, args: tuple, kwargs: dict | None) -> Any:
    if function in _READ_MEMORY:
        args = _as_plain_views(args)
    elif function in _GIVE_ADDRESS:
        _ = args[0].dense
    elif function == _SET_DATA:
        args[0]._dense, args[0]._pending = args[1].detach(), None
    elif not (function is Tensor.register_hook and _only_marks_backward(args[1])):
        for leaf in internals.tree_leaves(args[1] if function is torch.autograd.grad else args[0]):
            if type(leaf) is LateLogits and leaf.on_watched is not None:
                leaf.on_watched()
    return _run(function, args, kwargs)
