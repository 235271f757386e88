"""Compares our models with eager ones, for every model type of the installed transformers.

    python -m tests.model_sweep [--optimize] [--device cuda | emulated] [MODEL_TYPE ...]

It fails if any model gives another result, or raises an error that does not name the cause.
With `--optimize` it also says what a training step leaves to PyTorch, routers aside.
"""

import argparse
import copy
import inspect
import re
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import huggingface_hub
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_hopper
from tests.emulator import emulating
from tests.support.tiny_models import LENGTH, PADDING, build, model_classes, tiny_model
from torch_hopper.integrations.transformers import register

MATCHES, NOT_OURS, REFUSED = "matches", "matches without our attention", "refused"
UNTRIED, WRONG, CRASHES = "has no tiny model", "WRONG", "CRASHES"
STEPS = 3
ROUTER = re.compile(r"router|(^|\.|expert_)gate\.")
COSTS = {
    "products": re.compile(r"(add|b|badd)?b?mm|_grouped_mm"),
    "norms": re.compile(r"rsqrt|.*(layer|rms)_norm"),
    "activations": re.compile(r"(gelu|silu|relu|mish|erf)_?"),
    "attention": re.compile(r"_softmax|_scaled_dot_product.*"),
}


class _AttentionCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.name().startswith("hopper::fmha")
        return op(*args, **kwargs or {})


class _LeftToPyTorch(TorchDispatchMode):
    """Only what has a gradient counts, so RoPE's tables do not."""

    def __init__(self, model):
        super().__init__()
        weights = (x for name, x in model.named_parameters() if ROUTER.search(name))
        self.kinds, self._routers = set(), {weight.untyped_storage() for weight in weights}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.layout == torch.strided]
        counts = any(x.requires_grad for x in tensors) and op.namespace == "aten"
        if counts and self._routers.isdisjoint(x.untyped_storage() for x in tensors):
            name = op.overloadpacket.__name__
            if name != "_softmax" or tensors[0].dim() > 3:
                self.kinds |= {kind for kind, names in COSTS.items() if names.fullmatch(name)}
        return op(*args, **kwargs or {})


def left_to_pytorch(class_name):
    model, inputs = tiny_model(class_name)
    torch_hopper.optimize(model)
    with _LeftToPyTorch(model) as left:
        _loss(model, inputs)
    return sorted(left.kinds)


def _forward(model, inputs):
    transformers.set_seed(0)
    output = model(**_on(model, inputs))
    values = output.values() if isinstance(output, dict) else tree_leaves(output)
    floats = [v for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()]
    return (floats or [v for v in tree_leaves(output) if isinstance(v, torch.Tensor)])[0]


def _unpadded(model, inputs):
    out, real = _forward(model, inputs), inputs["attention_mask"].bool()
    if out.shape[1:2] != real.shape[1:2]:
        return out
    return out[real] if len(out) == len(real) else out[:, real.all(0)]


def _loss(model, inputs):
    """Only the outermost module trains: it then defers its logits, and no layer drops anything."""
    inputs = _on(model, inputs)
    with torch.enable_grad(), patch.object(model, "training", True):
        if model.can_generate() and "input_ids" in inputs:
            return model(**inputs, labels=inputs["input_ids"].clone()).loss.reshape(1)
        out = _forward(model, inputs).flatten().float()
        return (out * torch.arange(len(out), device=out.device).cos()).sum(0, keepdim=True)


def _gradients(model, inputs):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(_loss(model, inputs), trained, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _generate(model, inputs):
    def same_text(tokens, scores):
        return torch.zeros_like(scores).index_fill(1, tokens.new_tensor([tokens.shape[1]]), 1)

    made = model.generate(
        **_on(model, {key: value for key, value in inputs.items() if key != "decoder_input_ids"}),
        max_new_tokens=STEPS,
        do_sample=False,
        num_beams=1,
        logits_processor=[same_text],
        disable_compile=True,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return torch.stack(made.logits)


def _on(model, inputs):
    def moved(tensor):
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)

    return {key: moved(v) if isinstance(v, torch.Tensor) else v for key, v in inputs.items()}


def _cases(model, inputs):
    """Names, functions, inputs, and for left padding also inputs whose padded tokens differ.

    A padded token may see no key. Eager attention then averages all values, later ones too, and
    SDPA gives zeros. So what depends on those tokens is not defined.
    """
    yield "plain", _forward, inputs, None
    yield "gradients", _gradients, inputs, None
    if model.can_generate() and "input_ids" in inputs:
        yield "loss", _loss, inputs, None
    accepted = inspect.signature(model.forward).parameters
    main = next((name for name in inputs if name.startswith("input")), None)
    if main is None:
        return
    whole = torch.ones(inputs[main].shape[:2], dtype=torch.long)
    right, padded = whole.clone(), whole.shape[1] * PADDING // LENGTH
    right[0, whole.shape[1] - padded :] = 0
    left = inputs | {"attention_mask": right.flip(1)}
    other = left | {main: inputs[main].clone()}
    other[main][0, :padded] += 1
    if "attention_mask" in accepted:
        yield "right padding", _unpadded, inputs | {"attention_mask": right}, None
        yield "left padding", _unpadded, left, other
    if "position_ids" in accepted:
        positions = torch.arange(LENGTH).repeat(2, 1)
        gap = {"position_ids": positions + 3 * (positions > 9)}
        yield "a gap in the positions", _forward, inputs | gap, None
    for cache in (None, "static") if model.can_generate() else ():
        name, option = f"generation, {cache or 'default'} cache", {"cache_implementation": cache}
        yield name, _generate, inputs | option | {"attention_mask": whole}, None
        yield f"padded {name}", _generate, left | option, other | option


def _error(actual, expected, defined):
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = (tensor[defined].double() for tensor in (actual, expected))
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def _initialised(model, change):
    with torch.device("meta"):
        blank = build(type(model), model.config, "eager")
        change(blank)
    for tensor in blank.to_empty(device="cpu").state_dict().values():
        tensor.zero_()
    torch.manual_seed(0)
    blank.init_weights()
    return blank.state_dict()


def _describe(fault):
    return f"{type(fault).__name__}: {' '.join(str(fault).split())[:160]}"


@torch.no_grad()
def verdict(class_name, device="cpu", optimizes=False, reference="eager"):
    """One of the verdicts above, and the details. Ours is optimised, or else converted."""
    try:
        exact, inputs = tiny_model(class_name)
    except Exception as fault:
        return UNTRIED, _describe(fault)
    try:
        ours = build(type(exact), exact.config, "eager" if optimizes else "hopper")
    except KeyError as fault:  # the model looks the name up in a table of its own classes
        return REFUSED if fault.args == ("hopper",) else CRASHES, _describe(fault)
    ours.load_state_dict(exact.state_dict())
    if reference != "eager":
        exact.set_attn_implementation(reference)
    place = "cpu" if device == "emulated" else device
    plain = copy.deepcopy(exact.to(place))  # its error sets the limit
    if device == "cpu":
        for parameter in filter(torch.is_floating_point, plain.parameters()):
            parameter *= 1 + 1e-7 * torch.randn_like(parameter)
    else:  # the kernels take 16 bits
        plain.bfloat16()
        ours.to(place, torch.bfloat16)
    change = torch_hopper.optimize if optimizes else torch_hopper.convert
    try:
        change(ours)
    except Exception as fault:
        return CRASHES, f"{change.__name__}: {_describe(fault)}"

    found, calls = {}, _AttentionCalls()
    expected, actual = _initialised(exact, lambda _: None), _initialised(exact, change)
    if not all(torch.equal(actual[key].nan_to_num(), expected[key].nan_to_num()) for key in actual):
        found[WRONG] = f"init_weights after {change.__name__}"
    for name, run, case, other in _cases(exact, inputs):
        try:
            expected = run(exact, case)
            defined = expected.abs() < 1e30
            if other is not None:
                same = torch.isclose(run(exact, other), expected, rtol=1e-4, atol=1e-5)
                defined &= same.all(-1, keepdim=True)
        except Exception as fault:  # eager attention cannot do it either
            if name == "plain":
                return UNTRIED, _describe(fault)
            continue
        try:
            with calls, emulating() if device == "emulated" else nullcontext():
                runs = 1 + (optimizes and run is not _generate)  # the second is from tapes
                error = max(_error(run(ours, case), expected, defined) for _ in range(runs))
        except Exception as fault:
            is_named = isinstance(fault, ValueError) and str(fault).startswith("torch_hopper:")
            found.setdefault(REFUSED if is_named else CRASHES, f"{name}: {_describe(fault)}")
            continue
        limit = 1e-3 if device == "cpu" else 0.01
        if not (error <= limit or error <= limit + 3 * _error(run(plain, case), expected, defined)):
            found[WRONG] = found.get(WRONG, "") + f"{name}: {error:.2%} off; "
    worst = next((kind for kind in (WRONG, CRASHES, REFUSED) if kind in found), None)
    # Where sdpa and eager attention differ, as in PaliGemma, plain "hopper" follows sdpa.
    if worst == WRONG and reference == "eager" and not optimizes and exact._supports_sdpa:
        return verdict(class_name, device, reference="sdpa")
    return (worst, found[worst]) if worst else (MATCHES if calls.count else NOT_OURS, "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", help="all by default")
    parser.add_argument("--optimize", action="store_true", help="in place of convert")
    parser.add_argument("--device", default="cpu", help="emulated runs the kernels on the CPU")
    arguments = parser.parse_args()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some configs name a backbone on the hub
    register()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    classes, counts, are_whole = model_classes(), Counter(), []
    for model_type in arguments.model_types or classes:
        kind, details = verdict(classes[model_type], arguments.device, arguments.optimize)
        counts[kind] += 1
        if arguments.optimize and kind in (MATCHES, NOT_OURS):
            try:
                left = left_to_pytorch(classes[model_type])
            except Exception as fault:  # the plain model cannot train either
                left = [_describe(fault)]
            details = f"left: {', '.join(left)}" if left else ""
            are_whole += [not left] * classes[model_type].endswith(("CausalLM", "LMHeadModel"))
        print(f"{model_type:36} {kind}  {details}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    if are_whole:
        print(f"{sum(are_whole)} of {len(are_whole)} causal language models leave nothing")
    sys.exit(bool(counts[WRONG] or counts[CRASHES]))


if __name__ == "__main__":
    main()
