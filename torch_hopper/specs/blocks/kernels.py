"""The kernels that join parameters, and those of the dropout before LoRA's adapters."""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType

from ..base import FLOATS, HALVES, Address, Long, Spec, runtime

VECTOR = 8
"""The elements that a thread takes."""
JOINED_TENSORS = 6
"""Both matrices of three adapters."""


@dataclass(frozen=True)
class Join(Spec):
    """Rounds dense tensors of whole vectors to `dtype`, and stores them one after the other."""

    family = "blocks"
    kind = "join"
    kernel = "join:JoinKernel"
    choices = MappingProxyType({"source_dtype": FLOATS, "dtype": HALVES})

    source_dtype: str
    dtype: str
    _: KW_ONLY
    out: Address = runtime(0)
    sources: tuple[Long, ...] = runtime((0,) * JOINED_TENSORS)
    ends: tuple[Long, ...] = runtime((0,) * JOINED_TENSORS)
    """Of each in the result, in vectors."""
    count: int = runtime(0)
    longest: Long = runtime(0)
    """In vectors."""


@dataclass(frozen=True)
class AdapterDropout(Spec):
    """Between a matrix and its dense `[copies, rows, vectors]`, each with a mask of its own."""

    family = "blocks"
    choices = MappingProxyType({"dtype": HALVES})

    dtype: str
    _: KW_ONLY
    matrix: Address = runtime(0)
    stride: Long = runtime(0)
    stacked: Address = runtime(0)
    copies: int = runtime(0)
    rows: int = runtime(0)
    vectors: int = runtime(0)
    seed: Address = runtime(0)
    first_stream: int = runtime(0)
    """The number of the first copy's mask."""
    threshold: int = runtime(0)


@dataclass(frozen=True)
class SpreadDropped(AdapterDropout):
    """Copies what each mask keeps of the matrix."""

    kind = "adapter_dropout"
    kernel = "dropout:SpreadKernel"


@dataclass(frozen=True)
class SumDropped(AdapterDropout):
    """Its gradient: the matrix becomes the sum of what the masks keep of the copies."""

    kind = "adapter_dropout_backward"
    kernel = "dropout:SumKernel"
