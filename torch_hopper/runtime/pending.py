"""A tensor whose computation `graphs/deferral.py` has deferred."""

from typing import Any, NoReturn

from torch import Tensor

from .._torch_internals import no_torch_function


def refuse_unseen_use() -> NoReturn:
    raise RuntimeError(
        "torch_hopper: TorchScript, native code or another thread has got a tensor whose"
        " computation an optimised block has deferred. Name that block in optimize's `skip`."
    )


class Pending(Tensor):
    FACTS = "shape", "dtype", "is_cuda", "hopper_key", "hopper_grad", "hopper_is_softmax"
    """Each instance has these in its `__dict__`, where reading them calls nothing."""
    shape: Any = None
    dtype: Any = None
    is_cuda: Any = None
    hopper_key: tuple
    hopper_is_softmax: bool
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **keywords: Any) -> NoReturn:  # type: ignore[override]
        refuse_unseen_use()
