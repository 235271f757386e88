"""The ops of rotary position embeddings."""
