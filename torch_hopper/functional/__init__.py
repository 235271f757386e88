"""The Python functions. `docs/operators.md` describes their arguments."""

from .. import autograd as _autograd  # noqa: F401  (registers the ops)
