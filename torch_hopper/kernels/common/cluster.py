"""The other blocks of a cluster."""

from cutlass import Int32

from .control import Value
from .ptx import compute, instruction


def _special_register(name: str) -> Value:
    return instruction(f"mov.u32 $0, %{name};", outputs=[Int32], pure=True)[0]


def rank() -> Value:
    return _special_register("cluster_ctarank")


def index() -> Value:
    return _special_register("clusterid.x")


def count() -> Value:
    return _special_register("nclusterid.x")


def in_block(address: Value, block_rank: Value) -> Value:
    """The same place in another block's shared memory."""
    return compute("mapa.shared::cluster.u32", Int32, address, block_rank)


def synchronise() -> None:
    """A barrier for all threads that have not exited. It orders no memory access."""
    instruction("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
