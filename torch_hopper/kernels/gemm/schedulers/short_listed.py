"""`Listed`, with a table that takes the host less time to pass."""

from .listed import Listed


class ShortListed(Listed):
    pass
