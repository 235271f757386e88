"""The loss of a linear layer's logits, which never exist whole."""
