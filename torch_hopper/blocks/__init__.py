"""The blocks of a transformer on named weights. They know no other library.

    linear.py, norm.py, mlp.py,         each block, as a function of our ops
    attention.py, mixer.py, layer.py
    residual.py                         modulated norms, gated sums, and norms beside a sum
    heads.py                            from projections to attention's heads
    quantized.py                        a linear layer's quantised weight
    fp8_rule.py                         where fp8 is faster
    one_call.py                         such a function as one autograd node

Any part of a block may also be a function, such as a module that has hooks. It is then called.
"""
