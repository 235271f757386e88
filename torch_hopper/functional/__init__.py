"""The Python functions. `docs/operators.md` describes their arguments.

The dispatcher takes half a microsecond for each option, so the common calls leave defaults out.
"""

from .. import autograd as _autograd  # noqa: F401  (registers the ops)
