"""ALiBi over rows of which several share each position, each with the slope of its own head."""

from ....specs.attention import parts
from ...common import ptx
from ...common.dsl import Value
from ..work import Block
from .alibi import Alibi


class GroupedAlibi(Alibi):
    part: parts.GroupedAlibi

    def rows(self, block: Block) -> tuple[list[Value], list[Value]]:
        places = [ptx.unsigned_divmod(row, self.part.group) for row in block.thread_rows]
        heads = [block.query_head * self.part.group + member for _, member in places]
        return [position for position, _ in places], heads
