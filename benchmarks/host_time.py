"""Host time of one eager call on small tensors, in microseconds, beside the matching PyTorch op."""

import timeit
from functools import partial

import torch
import torch.nn.functional as F
from contest import randn
from products import small_products

import torch_hopper  # noqa: F401

hopper = torch.ops.hopper


def microseconds(calls):
    """They take turns, as the host's speed drifts. Runs are short, so that no queue fills."""

    def fastest(call):
        return min(timeit.repeat(call, torch.cuda.synchronize, repeat=3, number=15)) / 15 * 1e6

    turns = [list(map(fastest, calls)) for _ in range(50)]
    return map(min, zip(*turns, strict=True))


def main():
    for tracked in (False, True):
        q, x, weight = (
            randn(*shape).requires_grad_(tracked) for shape in ((1, 64, 4, 64), (256, 256), (256,))
        )
        heads_first = q.transpose(1, 2)
        a, b = small_products()
        pairs = {
            "fmha": (
                partial(hopper.fmha, q, q, q),
                partial(F.scaled_dot_product_attention, *[heads_first] * 3),
            ),
            "gemm": (partial(hopper.gemm, x, x), partial(torch.mm, x, x)),
            "linear": (partial(hopper.linear, x, x, weight), partial(F.linear, x, x, weight)),
            "rms_norm": (
                partial(hopper.rms_norm, x, weight),
                partial(F.rms_norm, x, (256,), weight),
            ),
            "layer_norm": (
                partial(hopper.layer_norm, x, weight, weight),
                partial(F.layer_norm, x, (256,), weight, weight),
            ),
        }
        if not tracked:
            pairs["gemm_list"] = (
                partial(hopper.gemm_list, a, b),
                lambda a=a, b=b: list(map(torch.mm, a, b)),
            )
        for name, calls in pairs.items():
            ours, theirs = microseconds(calls)
            print(
                f"{name:12} gradient={tracked!s:5} hopper={ours:.1f} torch={theirs:.1f}",
                f"ratio={ours / theirs:.2f}",
            )


if __name__ == "__main__":
    main()
