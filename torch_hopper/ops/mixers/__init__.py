"""The ops of the token mixers."""
