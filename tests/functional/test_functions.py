"""The Python functions leave out options that have their default, and lose no other."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_hopper

MATRIX, HEADS = torch.ones(8, 8), torch.ones(1, 4, 2, 8)
NORM_OPTIONS = {"eps": 0.0, "weight_offset": 1.0, "out_dtype": torch.float32}
CALLS = {
    "fmha": (
        (HEADS, HEADS, HEADS, None, None, None, torch.tensor(1)),
        {
            "softmax_scale": 0.5,
            "causal": True,
            "window_size": [-1, 0],
            "align": "top_left",
            "softcap": 2.0,
            "dropout_p": 0.5,
            "deterministic": True,
        },
    ),
    "gemm": ((MATRIX,) * 2, {"alpha": 0.0, "beta": 0.0, "out_dtype": torch.float32}),
    "linear": ((MATRIX,) * 2, {"out_dtype": torch.float32}),
    "rms_norm": ((MATRIX,), NORM_OPTIONS),
    "layer_norm": ((MATRIX,), NORM_OPTIONS),
}


class SeenOptions(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.options = kwargs
        return op(*args, **kwargs)


@pytest.mark.parametrize("name", CALLS)
def test_the_op_gets_the_options_that_were_given(name):
    args, options = CALLS[name]
    for given in [{}, *({key: value} for key, value in options.items()), options]:
        with SeenOptions() as seen:
            getattr(torch_hopper, name)(*args, **given)
        assert seen.options == given
