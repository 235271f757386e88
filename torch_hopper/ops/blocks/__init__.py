"""Private ops that run linear layers side by side, or a whole MLP, with their adapters."""
