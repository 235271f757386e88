"""Finds whether a tile differs from the one that was last quantised.

Each thread takes two NH hashes of its words (Black et al., "UMAC", 1999). Philox makes those
depend on the thread, and a warp's sums are its digest of 128 bits. A change of any kind leaves that
the same with a chance of about 2^-64 at most.
"""

import operator
from collections.abc import Sequence
from hashlib import sha256

from ...specs.quantize.kernels import DIGEST_BYTES, THREADS
from ..common import ptx
from ..common.dsl import (
    Boolean,
    Int32,
    Int64,
    Value,
    cta_count,
    cta_index,
    instruction,
    thread_index,
    when,
)
from ..common.philox import philox


def _key(*position: int) -> int:
    return int.from_bytes(sha256(bytes(position)).digest()[:4], "little", signed=True)


def _hash(words: Sequence[Value], which: int) -> tuple[Value, Value]:
    keyed, total = [word + _key(which, at) for at, word in enumerate(words)], Int64(0)
    for pair in zip(keyed[::2], keyed[1::2], strict=True):
        total = ptx.compute("mad.wide.u32", Int64, *pair, total)
    low, high = instruction("mov.b64 {$0, $1}, $2;", total, outputs=[Int32] * 2, pure=True)
    return philox(low, high, thread_index())


class Digest:
    """This warp's, if there are any. It is loaded at once, so that it arrives with the tile."""

    def __init__(self, digests: Value, ahead: Value) -> None:
        warp = THREADS // 32 * cta_index() + (thread_index() >> 5)
        self._address = ptx.advanced(digests, (warp, DIGEST_BYTES))
        self._kept = ptx.load("global", self._address, Int32, 4, digests != 0)
        with when((digests != 0) & (cta_index() + ahead < cta_count())):
            later = ptx.advanced(self._address, (ahead, THREADS // 32 * DIGEST_BYTES))
            instruction("prefetch.global.L2 [$0];", later)

    def changes_with(self, words: Sequence[Value]) -> Value:
        """Whether that of any warp of the CTA does. It stores the new one."""
        new = [ptx.lanes_reduce(operator.add, x, 32) for i in (0, 1) for x in _hash(words, i)]
        differs = ptx.tree_reduce(operator.or_, list(map(operator.xor, self._kept, new))) != 0
        anywhere = ptx.compute("bar.red.or.pred", Boolean, 0, differs, pure=False)
        ptx.store("global", self._address, new, differs & (ptx.lane_index() == 0))
        return anywhere
