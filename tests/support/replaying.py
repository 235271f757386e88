from contextlib import contextmanager
from unittest.mock import patch

from torch_hopper.runtime.op import Call
from torch_hopper.runtime.plan_cache import CACHE


@contextmanager
def always_replaying():
    """A new signature is recorded by a call of its own, so that a test sees only plans."""
    plan_and_run = Call.plan_and_run.__func__

    def run(call, args, options, key):
        outputs = plan_and_run(call, args, options, key)
        if key not in CACHE.plans or call.op._schema.is_mutable:
            return outputs
        del outputs  # some tests measure the peak of memory
        return call.run_kernels(args, options)

    with (
        patch.object(Call, "plan_and_run", classmethod(run)),
        patch.object(CACHE, "is_second_call", lambda _: True),
    ):
        yield
