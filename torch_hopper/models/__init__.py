"""`optimize`.

    walk.py                 finds the blocks of a model, and writes the report
    linears.py, lora.py     linear layers, their adapters, and the rule for fp8
    norms.py, mlp.py, logits.py
    transformers/           attention, decoder layers, and models as wholes

A block's file has three things. `plan_of` tries the module's own `forward`, and says how it is
wired. `describe` joins that plan with the children as they are now. A mixin's `forward` follows
the description for as long as its guard holds. A child that is not plain is simply called.
"""

from .optimization import optimize
from .walk import OptimizationReport

__all__ = ["OptimizationReport", "optimize"]
