"""Compares the kernels with the reference, on seeded random calls of each op.

python -m tests.op_sweep [--device cuda] [--seeds FIRST END] [NAME ...]
"""

import argparse
import sys
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulator import emulating
from tests.support.random_calls import CALLS, Draw
from tests.support.replaying import always_replaying


def _results(function, args, options, seed):
    outputs = [x for x in tree_leaves(function(*args, **options)) if x is not None]
    leaves = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    trained, draw = [x for x in outputs if x.requires_grad], Draw(seed)
    grads = [draw.tensor(*x.shape, dtype=x.dtype, learns=False).to(x.device) for x in trained]
    gradients = torch.autograd.grad(trained, leaves, grads, allow_unused=True) if trained else ()
    return [x.detach().cpu().double() for x in (*outputs, *gradients) if x is not None]


def differences(call, seed, device="cpu"):
    """Describes each output and gradient that differs by more than roundings do."""
    draw = Draw(seed)
    function, args, options = call(draw)
    expected = _results(function, args, options, seed)
    rounds_to_fp8 = call.__name__ in ("fp8_linear", "scaled_fmha") or options.get("fp8_recipe")
    tolerance = 0.06 if rounds_to_fp8 else 0.02
    args, options = tree_map_only(torch.Tensor, lambda x: x.to(device), (args, options))
    machine = {"sms": draw.one(2, 4, 132), "starts_late": draw.maybe(True), "seed": seed}
    with (
        emulating(**machine) if device == "cpu" else nullcontext(),
        draw.maybe(always_replaying, nullcontext)(),
    ):
        actual = _results(function, args, options, seed)
    found = []
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        ours, exact = (x.nan_to_num(torch.nan, neginf=-10) for x in pair)
        error, size = (ours - exact).norm(), exact.norm()
        floor = 0.02 if exact.dim() == 1 else 1e-3  # the terms of a sink's gradient may cancel
        if not error <= tolerance * size + floor * exact.numel() ** 0.5:
            found.append(f"result {index} is off by {error:.3g} in {size:.3g}")
    return found


def main():
    calls = {call.__name__: call for call in CALLS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(calls)}; all by default")
    parser.add_argument("--device", default="cpu", help="on the CPU, the kernels are emulated")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 10), metavar=("FIRST", "END"))
    arguments, failures = parser.parse_args(), 0
    for seed in range(*arguments.seeds):
        for name in arguments.names or calls:
            try:
                found = differences(calls[name], seed, arguments.device)
            except Exception as fault:
                found = [repr(fault)]
            failures += bool(found)
            print(f"{name:16} {seed:4} {'; '.join(found) or 'matches'}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
