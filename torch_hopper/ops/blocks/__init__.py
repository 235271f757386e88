"""Private ops that each run a whole block of a model, so that one replay launches it all."""
