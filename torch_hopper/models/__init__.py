"""`optimize`, `restore` and `compare`.

    walk.py, report.py      finds the blocks of a model, and says what became of them
    linears.py, lora.py     linear layers and their adapters
    transposed_linears.py, norms.py, mlp.py, ungated_mlp.py, logits.py
    any_block.py            all other blocks, whose operations go to the rules of `graphs`
    transformers/           attention, token mixers, decoder layers, and models as wholes
    trainers/               transformers' and TRL's trainers
    restoration.py          undoes it all
    comparison.py           runs a step both ways, with snapshot.py and time_left.py

A block's file has four things. `plan_of` tries the module's own `forward`, and says how it is
wired. `describe` joins that plan with the children as they are now. `block_of` turns that into a
block on named weights, which a mixin's `forward` runs for as long as the description's guard holds.
A child that is not plain is simply called.
"""

from .comparison import Comparison, compare
from .optimization import optimize
from .report import OptimizationReport
from .restoration import restore

__all__ = ["Comparison", "OptimizationReport", "compare", "optimize", "restore"]
