"""Matrix products: one main loop, with schedulers and epilogues plugged into it."""
