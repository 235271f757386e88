"""The other CTAs of a cluster."""

from .dsl import Int32, Value, instruction
from .ptx import compute


def _special_register(name: str) -> Value:
    return instruction(f"mov.u32 $0, %{name};", outputs=[Int32], pure=True)[0]


def rank() -> Value:
    return _special_register("cluster_ctarank")


def index() -> Value:
    return _special_register("clusterid.x")


def count() -> Value:
    return _special_register("nclusterid.x")


def in_cta(address: Value, cta_rank: Value) -> Value:
    """The same place in another CTA's shared memory."""
    return compute("mapa.shared::cluster.u32", Int32, address, cta_rank)


def synchronise() -> None:
    """A barrier for all threads that have not exited. It orders no memory access."""
    instruction("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
