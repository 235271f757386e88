"""For selective activation checkpointing."""

from ..runtime.declarations import Checkpoint, Op


def _ops_with(policy: Checkpoint) -> list:
    return [declared.op for declared in Op.registered if declared.checkpoint is policy]


ATTENTION_OPS = _ops_with(Checkpoint.SAVE_ATTENTION)
"""Their outputs are small beside the work of recomputing them."""

OPS_TO_SAVE = ATTENTION_OPS + _ops_with(Checkpoint.SAVE)
"""For `create_selective_checkpoint_contexts`: the ops that arithmetic bounds, and not memory."""
