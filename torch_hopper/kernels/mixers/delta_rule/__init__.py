"""The gated delta rule in chunks (Yang et al., arXiv:2412.06464; Kimi Linear, arXiv:2510.26692).

A chunk of 64 tokens starts from the state S. Qs and Ks are decayed from its start, and Ke to its
end. P holds the decayed q_i . k_j for j <= i, A the decayed k_i . k_j for j < i, and C is
-A (I + beta A)^-1. A token's *error* is v - S^T k on the state that it meets.

    forward                               backward
    R = V - Ks S                          G = P^T dO + Ke dS'
    E = R + C (beta R)      errors        dU = G + C^T (beta G)
    U = beta E              updates       dV = beta dU
    O = Qs S + P U                        dS = decay dS' + Qs^T dO - Ks^T dV
    S' = decay S + Ke^T U

    prepare.py     C and P of every chunk at once (`solve.py`, `pairs.py`)
    remainders.py  what a backward still needs of that, if its forward has kept C and P
    scan.py        the recurrences above, in the order of the chunks (`steps.py`)
    combine.py     joins the segments of a long sequence
    gradients.py   from S, dS', E and dU, the other gradients of every chunk at once
    backward.py    the backward's scan and those gradients in one, for the commonest heads
    decode.py      the plain recurrence, for a few tokens

MMAs take bf16 whatever the dtype, as states and their gradients need its range. Where keys repeat,
the updates of a chunk nearly cancel, which magnifies each rounding; and where beta stays near 2, no
rounding is ever forgotten. Such a chunk is *precise* (`sensitivity.py`): its operands come in two
parts (`precision.py`).
"""
