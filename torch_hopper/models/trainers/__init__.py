"""transformers' `Trainer`, and TRL's trainers.

    walk.py                 optimises a trainer's models alike, and with losses.py their losses
    trainer.py              what the trainer itself does otherwise; optimizer.py has its AdamW
    token_head.py           TRL's per-token head; unpadding.py spares its calls their padding
    full_precision.py       the calls that a trainer makes outside its autocast
    reference_log_probs.py  those that a trainer has computed ahead

Only `trainer.py`, and the two files that it imports, load without transformers.
"""
