"""The division of a CTA's warps into producers and consumers."""

from collections.abc import Callable, Sequence

from ...specs.base import SHARED_BYTES
from . import ptx
from .dsl import Value, either, set_register_limit, when
from .kernel import Launch, await_earlier_kernels

Role = Callable[[], None]


def specialised_launch(ctas: Value, warpgroups: int, cluster: Value = None) -> Launch:
    """One producer warpgroup and `warpgroups` of consumers, alone on their SM."""
    return Launch(ctas, 128 * (warpgroups + 1), SHARED_BYTES, cluster, ctas_per_sm=1)


def run_roles(
    producers: Sequence[Role],
    consumer: Callable[[Value], None],
    warpgroups: int,
    awaits: bool = True,
    busy_producers: bool = False,
) -> None:
    """Give each of `producers` a warp of warpgroup 0, and its spare registers to the consumers.

    `consumer` receives its warp's index among the consumers. Without `awaits`, each role calls
    `await_earlier_kernels` itself.
    """
    assert len(producers) <= 4
    shares = {1: (0, 0), 2: (24, 240), 3: (32, 160), 4: (24, 112)}  # one consumer needs no help
    if busy_producers:
        shares |= {2: (40, 232), 4: (32, 112)}
    producer_registers, consumer_registers = shares[warpgroups]
    if awaits:
        await_earlier_kernels()
    warp = ptx.warp_index()

    def produce() -> None:
        if producer_registers:
            set_register_limit(producer_registers, rises=False)
        for index, role in enumerate(producers):
            with when(warp == index):
                role()

    def consume() -> None:
        if consumer_registers:
            set_register_limit(consumer_registers, rises=True)
        consumer(warp - 4)

    either(warp < 4, produce, consume)
