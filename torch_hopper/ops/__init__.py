"""The ops of `torch.ops.hopper`: schema, checks, fake and launch."""
