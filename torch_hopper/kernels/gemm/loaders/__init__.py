"""Each brings the tiles of one operand into shared memory."""
