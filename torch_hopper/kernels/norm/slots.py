"""How the backward's inputs reach a thread, some rows ahead."""

from ...specs.base import ITEM_BYTES
from ...specs.norm.kernels import MAX_THREADS, NormBackward
from ..common import ptx
from ..common.dsl import Int32, Value, instruction, select
from .rows import RowPart


class Slots:
    """Each thread copies its own vectors into its own shared memory, so it needs no barrier."""

    def __init__(self, spec: NormBackward, part: RowPart, memory: Value, stage_bytes: int) -> None:
        self._part, self._memory, self._stage_bytes = part, memory, stage_bytes
        self._spec, self._dtypes = spec, spec.staged_dtypes
        self._tensors = spec.staged_tensors

    def _place(self, stage: Value, tensor: int, vector: int) -> tuple[Value, int]:
        sizes = [4 * self._part.words(dtype) for dtype in self._dtypes]
        offset = MAX_THREADS * (
            sum(sizes[:tensor]) * len(self._part.offsets) + sizes[tensor] * vector
        )
        return self._memory + stage * self._stage_bytes + self._part.thread * sizes[tensor], offset

    def _remaining(self, tensor: int, row: Value) -> Value:
        is_present = tensor < 2 or self._tensors[tensor].address != 0
        return select(is_present, self._part.remaining(row), 0)

    def open(self, row: Value) -> None:
        """Waits for the oldest row that was fetched."""
        for pending in range(self._spec.max_stages):
            instruction(f"@$0 cp.async.wait_group {pending};", self._spec.stages == pending + 1)

    def fetch(self, stage: Value, row: Value) -> None:
        """What lies outside a tensor, or in an absent one, arrives as zeros."""
        part = self._part
        addresses = part.addresses(row, self._tensors, self._dtypes)
        prefetch = "" if part.spec.wide else ".L2::256B"
        for tensor, (address, dtype) in enumerate(zip(addresses, self._dtypes, strict=True)):
            size, remaining = 4 * part.words(dtype), self._remaining(tensor, row)
            for vector, column in enumerate(part.offsets):
                slot, offset = self._place(stage, tensor, vector)
                instruction(
                    f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{prefetch}"
                    f" [$0+{offset}], [$1+{column * ITEM_BYTES[dtype]}], {size}, $2;",
                    slot,
                    address,
                    remaining <= column,
                )
        instruction("cp.async.commit_group;")

    def read(self, stage: Value, tensor: int, vector: int) -> list[Value]:
        (slot, offset), dtype = self._place(stage, tensor, vector), self._dtypes[tensor]
        words = ptx.load("volatile.shared", slot, Int32, self._part.words(dtype), offset=offset)
        return ptx.unpack(words, dtype)


class Elements(Slots):
    """`cp.async` takes no 2 bytes. So rows come ahead only into the L2, and then into registers."""

    def fetch(self, stage: Value, row: Value) -> None:
        self._part.prefetch(row, self._tensors[:2], self._dtypes[:2])

    def open(self, row: Value) -> None:
        part, addresses = self._part, self._part.addresses(row, self._tensors, self._dtypes)
        self._words = [
            [
                part.load(address, self._remaining(tensor, row), i, dtype)
                for i in range(len(part.offsets))
            ]
            for tensor, (address, dtype) in enumerate(zip(addresses, self._dtypes, strict=True))
        ]

    def read(self, stage: Value, tensor: int, vector: int) -> list[Value]:
        return self._part.unpack(self._words[tensor][vector], self._dtypes[tensor])
