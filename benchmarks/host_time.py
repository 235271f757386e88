"""Host time of one eager call on small tensors, in microseconds, beside the matching PyTorch op.

Each of ours is timed as `torch.ops.hopper.*` and as its Python function.
"""

import timeit
from functools import partial

import torch
import torch.nn.functional as F
from contest import randn
from products import small_products

import torch_hopper

ENTRANCES = torch.ops.hopper, torch_hopper


def microseconds(calls):
    """They take turns, as the host's speed drifts. Runs are short, so that no queue fills."""

    def fastest(call):
        return min(timeit.repeat(call, torch.cuda.synchronize, repeat=3, number=15)) / 15 * 1e6

    turns = [list(map(fastest, calls)) for _ in range(50)]
    return map(min, zip(*turns, strict=True))


def products_in_a_loop(a, b):
    return list(map(torch.mm, a, b))


def main():
    for tracked in (False, True):
        q, x, weight = (
            randn(*shape).requires_grad_(tracked) for shape in ((1, 64, 4, 64), (256, 256), (256,))
        )
        sdpa = partial(F.scaled_dot_product_attention, *[q.transpose(1, 2)] * 3)
        rms_norm = partial(F.rms_norm, x, (256,), weight)
        layer_norm = partial(F.layer_norm, x, (256,), weight, weight)
        cases = [
            ("fmha", (q, q, q), {}, sdpa),
            ("fmha", (q, q, q), {"causal": True}, partial(sdpa, is_causal=True)),
            ("gemm", (x, x), {}, partial(torch.mm, x, x)),
            ("linear", (x, x, weight), {}, partial(F.linear, x, x, weight)),
            ("rms_norm", (x, weight), {}, rms_norm),
            ("rms_norm", (x, weight), {"eps": 1e-6}, partial(rms_norm, eps=1e-6)),
            ("layer_norm", (x, weight, weight), {}, layer_norm),
        ]
        if not tracked:
            lists = small_products()
            cases.append(("gemm_list", lists, {}, partial(products_in_a_loop, *lists)))
        for name, args, options, peer in cases:
            ours = [partial(getattr(api, name), *args, **options) for api in ENTRANCES]
            theirs, *times = microseconds([peer, *ours])
            op, function = (f"{time:.1f} ({time / theirs:.2f})" for time in times)
            print(
                f"{' '.join([name, *options]):12} gradient={tracked!s:5} torch={theirs:.1f}",
                f"op={op} function={function}",
            )


if __name__ == "__main__":
    main()
