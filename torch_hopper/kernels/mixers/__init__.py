"""Token mixers: recurrences along a sequence, in place of attention."""
