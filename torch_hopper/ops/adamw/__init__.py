"""The passes of AdamW over batches of weights."""
