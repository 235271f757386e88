"""Contests of norms. Their work is in bytes."""

import itertools
from functools import partial

import cases
import torch
import torch.nn.functional as F
from contest import Contest, backward_of, randn
from replay import Peer

import torch_hopper


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def _problems(shapes):
    for (rows, width), function in itertools.product(shapes, (rms_norm, layer_norm)):
        parameters = [randn(width) for _ in range(1 if function is rms_norm else 2)]
        yield function, f"{rows}x{width}", randn(rows, width), parameters, randn(rows, width)


def norm(peers):
    for function, size, x, parameters, dout in _problems(cases.NORM):
        args, name = [x, *parameters], f"{function.__name__}-{size}"
        plain = {"eager": function, "inductor": torch.compile(function, dynamic=False)}
        forwards = {key: [partial(peer, *args)] for key, peer in plain.items()}
        backwards = {key: [backward_of(peer, args, dout)] for key, peer in plain.items()}
        if peers and function is rms_norm:
            inputs = {"x": x, "weight": parameters[0]}
            forwards["quack"] = [Peer(peers, f"quack-rms-fwd-{size}", "out", **inputs)]
            inputs.update(dout=dout, rstd=forwards["quack"][0].tensors["rstd"])
            backwards["quack"] = [Peer(peers, f"quack-rms-bwd-{size}", "dx", **inputs)]
        forwards["copy"], backwards["add"] = [x.clone], [partial(torch.add, x, dout)]
        ours = getattr(torch_hopper, function.__name__)
        yield Contest("fwd", name, 2 * x.nbytes, forwards, [partial(ours, *args)])
        yield Contest("bwd", name, 3 * x.nbytes, backwards, [backward_of(ours, args, dout)])


def _with_residual(function, x, residual, *parameters):
    total = x + residual
    return function(total, *parameters), total


def add_norm(_peers):
    for function, size, x, parameters, dout in _problems([(65536, 768), (16384, 4096)]):
        args, name = [x, torch.randn_like(x), *parameters], f"{function.__name__}-{size}"
        fused = torch.compile(partial(_with_residual, function), dynamic=False)
        ours = getattr(torch_hopper, f"add_{function.__name__}")
        forwards = ([lambda f=f, args=args: f(*args)[0]] for f in (fused, ours))
        yield Contest("fwd", name, 4 * x.nbytes, {"inductor": next(forwards)}, next(forwards))
        grads = dout, torch.randn_like(x)
        backwards = ([backward_of(f, args, *grads)] for f in (fused, ours))
        yield Contest("bwd", name, 4 * x.nbytes, {"inductor": next(backwards)}, next(backwards))
