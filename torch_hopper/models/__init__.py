"""`optimize`.

    walk.py           finds the blocks of a model, and writes the report
    probing.py        runs a block's own `forward` on sample rows, with stand-ins for its children
    linears.py        linear layers, their adapters, and the rule for fp8
    norms.py, mlp.py, attention.py, decoder_layer.py, logits.py, models.py

Each block's file has a `plan` that says how the block is wired, or why it cannot be fused, and a
mixin whose `forward` follows that plan. What may change later (hooks, adapters, other children) is
looked at in each call, and a child that is not plain is called as it always was.
"""

from .walk import OptimizationReport, optimize

__all__ = ["OptimizationReport", "optimize"]
