from contextlib import contextmanager
from unittest.mock import patch

from torch_hopper.ops import registry


@contextmanager
def always_replaying():
    """A new signature is traced by a call of its own, so that a test sees only replays."""
    run_kernels = registry.Call.run_kernels.__func__

    def run(call, args, options):
        is_new = call.signature(*args, **options) not in registry._replays
        if is_new and not call.op._schema.is_mutable:
            run_kernels(call, args, options)
        return run_kernels(call, args, options)

    with (
        patch.object(registry.Call, "run_kernels", classmethod(run)),
        patch.object(registry, "_TRACED_CALL", 1),
    ):
        yield
