"""The adapter for transformers' models. Only a program that has imported transformers loads it."""
