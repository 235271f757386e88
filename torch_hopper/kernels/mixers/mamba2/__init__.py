"""Mamba-2's scan in blocks of tokens (Dao and Gu, arXiv:2405.21060).

L[i, j] is the decay from token j to a later token i, s that from the block's start, and e that to
its end. A block starts from the state S and ends in S'.

    Y = (C B^T * L * dt) X + s * C S^T          dX = dt * ((B C^T * L^T) dY + e * B dS'^T)
    S' = decay S + (e * dt * X)^T B             dS = decay dS' + (s * dY)^T C

So the right column is the left one, run backwards. With Z = dY X^T * L * dt, summed over the heads
of a group, dC = Z B + s * dY S and dB = Z^T C + e * dt * X dS'. These mirror each other too.

    scan.py             Y, or dX, in blocks of 64; it can save S, or dS', every 128 tokens
    gradients.py        from those, dB and dC of every chunk of 128 at once
    step_gradients.py   the gradients of dt, a and d, from terms that `gradients.py` leaves
    exact_rates.py      that of a again, where it has cancelled
    decode.py           the plain recurrence, for a few tokens

Memory bounds them all. A state is twice as large as 64 tokens of x, hence the longer chunks.
No decay is ever divided by.
"""
