"""The token mixers of hybrid models.

All of transformers' mixers call a few functions for their convolution and their scan, which other
packages may replace. So a mixer can run its own `forward`, with its cache and all else as written,
around our kernels. A call without a cache runs as one block, if the mixer has the usual wiring.

    functions.py    those functions, on our kernels
    forward.py      a copy of a mixer's `forward` that calls them
    plan.py         recognises the usual wiring, with samples.py and sources.py
    mixer.py        the module
    packing.py      the documents of a packed batch
    whole_mask.py   a mask of ones that is read without a wait
    walk.py         finds them in a model
"""
