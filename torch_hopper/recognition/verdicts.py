"""The one way in which recognition says no."""


class Unsuitable(Exception):
    """A module must be left alone. The message is the reason."""
