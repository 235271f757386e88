"""Finds out what a module's own `forward` computes, and notices when that changes.

    recognise.py    keeps each trial's verdict, for all modules that are like the one tried
    trial.py        runs the forward on samples, with stand-ins for children
    attributes.py   watches what it reads from the module
    code.py         watches the Python that it runs, and stops its side effects
    operations.py   watches what it does to tensors
    substitution.py copies a function so that it calls others
    guards.py       all that was read, as one cheap comparison
    binding.py      keeps a module's description for as long as its guard holds, also in a graph

A block of no known kind is followed through a real call instead:

    witness.py      follows its lines as they run, and changes nothing
    conditions.py   one cheap comparison of the state that they can have read

Both learn that state in the same way:

    frames.py       reports each line before it runs, and lines.py says what that mentions
    survey.py       finds all that those names reach; natives.py has what needs no guard

Nothing here knows a library of models, or a kind of block.
"""
