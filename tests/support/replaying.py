from contextlib import contextmanager
from unittest.mock import patch

from torch_hopper.runtime import op as registry


@contextmanager
def always_replaying():
    """A new signature is traced by a call of its own, so that a test sees only replays."""
    plan_and_run = registry.Call.plan_and_run.__func__

    def run(call, key, args, options):
        known = len(registry._replays)
        outputs = plan_and_run(call, key, args, options)
        if len(registry._replays) == known or call.op._schema.is_mutable:
            return outputs
        del outputs  # some tests measure the peak of memory
        return call.run_kernels(args, options)

    with (
        patch.object(registry.Call, "plan_and_run", classmethod(run)),
        patch.object(registry, "_TRACED_CALL", 1),
    ):
        yield
