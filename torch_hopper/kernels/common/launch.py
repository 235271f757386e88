"""A kernel's signature, its launch, and the division of a block's warps into roles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, get_type_hints

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ...specs.base import SHARED_BYTES, Long
from . import ptx
from .control import Value, either, when
from .sync import publish_barriers

host = cute.jit(preprocess=False)
device = cute.kernel(preprocess=False)

DSL_TYPES = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": Float32,
}
_Scalars = TypeVar("_Scalars", bound=tuple)


def tensor_argument(dtype: str, rank: int, alignment: int = 16) -> cute.Tensor:
    """Any tensor whose last dimension is dense and whose rows are aligned."""
    element = DSL_TYPES[dtype]
    multiple = 8 * alignment // element.width
    shape = tuple(cute.sym_int() for _ in range(rank))
    strides = (*(cute.sym_int64(divisibility=multiple) for _ in range(rank - 1)), 1)
    return cute.runtime.make_fake_tensor(element, shape, strides, assumed_align=alignment)


def stream_anchor() -> cute.Tensor:
    """A launch takes its stream from a tensor. One that passes only addresses adds an empty one."""
    return tensor_argument("float32", 1, alignment=4)


def scalar_arguments(fields: type[_Scalars]) -> _Scalars:
    """Placeholders for a NamedTuple of run-time scalars."""
    types = {int: Int32, Long: Int64, float: Float32}
    return fields(
        *(types[hint](0) for hint in get_type_hints(fields, include_extras=True).values())
    )


class Strided(NamedTuple):
    """Where a global tensor lies: its address, and its strides in bytes but for the last."""

    address: Int64
    strides: tuple

    @classmethod
    def of(cls, tensor: cute.Tensor) -> "Strided":
        size = tensor.element_type.width // 8
        strides = tuple(Int64(stride) * size for stride in tensor.stride[:-1])
        return cls(Int64(tensor.iterator.toint()), strides)

    def at(self, *indices: Value) -> Value:
        offsets = (Int64(i) * stride for i, stride in zip(indices, self.strides, strict=True))
        return sum(offsets, self.address)


def await_earlier_kernels() -> None:
    """Kernels are launched with `use_pdl`, so that their start overlaps the end of the one before.

    Each must call this before it touches global memory. It lets the next kernel do the same.
    """
    ptx.instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")


def release_later_kernels() -> None:
    """Lets the next kernel start even before `await_earlier_kernels`."""
    ptx.instruction("griddepcontrol.launch_dependents;")


def launch_specialised(kernel: Any, blocks: Value, consumers: int, stream: Any) -> None:
    """Launch one producer warpgroup and `consumers` more, alone on their SM."""
    threads = 128 * (consumers + 1)
    kernel.launch(
        grid=blocks,
        block=threads,
        smem=SHARED_BYTES,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


def run_roles(
    producers: Sequence[Callable[[], None]],
    consumer: Callable[[Value], None],
    consumers: int,
    clustered: bool = False,
    awaits: bool = True,
    busy_producers: bool = False,
) -> None:
    """Give each of `producers` a warp of warpgroup 0, and its spare registers to the consumers.

    `consumer` receives its warp's index among the consumers. Without `awaits`, each role calls
    `await_earlier_kernels` itself.
    """
    shares = {1: (0, 0), 2: (24, 240), 3: (32, 160), 4: (24, 112)}  # one consumer needs no help
    producer_registers, consumer_registers = shares[consumers]
    if busy_producers:
        producer_registers, consumer_registers = 40, 232
    publish_barriers(clustered)
    if awaits:
        await_earlier_kernels()
    warp = ptx.warp_index()

    def produce() -> None:
        if producer_registers:
            cute.arch.setmaxregister_decrease(producer_registers)
        for index, role in enumerate(producers):
            with when(warp == index):
                role()

    def consume() -> None:
        if consumer_registers:
            cute.arch.setmaxregister_increase(consumer_registers)
        consumer(warp - 4)

    either(warp < 4, produce, consume)
