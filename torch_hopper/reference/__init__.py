"""Each op in plain PyTorch. It runs wherever there is no Hopper GPU."""
