"""What all dropout masks share: Philox 2x32 (Salmon et al., 2011), and 16 bits for each element."""

PHILOX_MULTIPLIER = 0xD256D193
PHILOX_WEYL = 0x9E3779B9
PHILOX_ROUNDS = 7


def drop_threshold(probability: float) -> int:
    """An element is dropped where its 16 random bits are below this."""
    return min(round(probability * 2**16), 2**16 - 1)


def keep_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0
