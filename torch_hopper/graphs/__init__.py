"""Finds the parts of any block by the operations that it performs, and puts our ops in their place.

    nodes.py        a graph of calls without side effects, and its editing
    views.py        which elements of which result a node shows, however its views are spelt
    reading.py      what each of PyTorch's functions, and of our ops, means in that graph
    rules.py        the order of the rules, which are in
                    linears.py, norms.py, residuals.py, rope.py, attention.py, spelt_attention.py,
                    heads.py, images.py
    deferral.py     notes the calls while a block's own `forward` runs, with traces.py and watch.py
    multi_head.py   spells out `nn.MultiheadAttention`
    programs.py     makes the graph of those calls, and runs what the rules leave
    tapes.py        keeps all that one deferred call did, to do it again without the block's Python

The compile back end makes the same graph of Dynamo's. What no rule matches stays as it was called.
"""
