"""AdamW (Loshchilov and Hutter, arXiv:1711.05101), on any number of weights in one launch.

    table.py     writes an entry for each weight, and advances its count of steps
    passes.py    the gradients' norm, and the update; a CTA finds its weight in that table

The table is written from kernel arguments, so a step copies nothing from the host, and a CUDA
graph holds all of it.
"""
