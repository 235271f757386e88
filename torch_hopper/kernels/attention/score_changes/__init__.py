"""Each happens to a score between its MMA and the softmax."""
