"""Finds out what a module's own `forward` computes, and notices when that changes.

    recognise.py    keeps each trial's verdict, for all modules that are like the one tried
    trial.py        runs the forward on samples, with stand-ins for children
    attributes.py   watches what it reads from the module
    code.py         watches the Python that it runs: functions, globals, side effects
    operations.py   watches what it does to tensors
    substitution.py copies a function so that it calls others
    guards.py       all that was read, as one cheap comparison
    binding.py      keeps a module's description for as long as its guard holds, also in a graph

Nothing here knows a library of models, or a kind of block.
"""
