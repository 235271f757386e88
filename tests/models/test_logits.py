"""The logits and the loss of an optimised language model, against the plain model's."""

import copy
import io
import os
import pickle
import subprocess
import sys
import weakref
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.accuracy import assert_accurate
from tests.support.optimized_models import (
    assert_steps_alike,
    build,
    calls,
    pair,
    step,
    tokens,
    transformers,
)
from torch_hopper import optimize

SMALL = {"num_hidden_layers": 1, "use_cache": False}
SETTINGS = {
    "gemma2": {"final_logit_softcapping": 2.0},
    "phi": {"num_attention_heads": 1, "num_key_value_heads": 1},
}
REMEDY = r"skip=\["


@cache
def _pair(family):
    """Gemma 2 caps its logits and shares the head's weight. Phi's head has a bias."""
    return pair(family, **SMALL, **SETTINGS.get(family, {}))


def run(model, **inputs):
    model.zero_grad()
    torch.manual_seed(1)
    ids = tokens(model.device)
    return model(input_ids=ids, **{"labels": ids} | inputs)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def assert_alike(use, family="llama"):
    """`use(outputs, model)` gives the same results and leaves the same gradients."""
    results = [(use(run(model), model), gradients(model)) for model in _pair(family)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def other_loss(logits):
    return logits.logsumexp(-1).square().mean() / 10


def stored(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def from_storage(logits):
    return torch.empty(0).set_(logits.untyped_storage(), 0, logits.shape, logits.stride())


def with_new_data(logits):
    logits.data = torch.arange(6.0)
    return logits + 1


def into(logits):
    return torch.mul(torch.ones(logits.shape), 3, out=logits).clone(), logits + 0


class Other(torch.Tensor):
    pass


READERS = {
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64) + 0,
    "asarray": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "numpy": lambda x: x.numpy(force=True),
    "array": torch.no_grad()(np.asarray),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "data_ptr": lambda x: x.data_ptr() == x.detach().data_ptr() != 0,
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.contiguous())),
    "storage": from_storage,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": stored,
    "copy": copy.copy,
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "data": lambda x: x.data,
    "new data": with_new_data,
    "out": torch.no_grad()(into),
    "copy_": lambda x: torch.empty(x.shape).copy_(x),
    "in a list": lambda x: torch.cat([x, x]),
    "iteration": list,
    "beside a subclass": lambda x: x + torch.ones(()).as_subclass(Other),
    "reshaped in place": lambda x: (x.unsqueeze_(0).shape, x.transpose_(1, 2).stride(), x + 0),
    "flags": lambda x: (x.requires_grad, x.is_leaf, x.grad_fn is None, x.is_contiguous()),
    "vmap": torch.vmap(other_loss),
    "func.grad": torch.func.grad(other_loss),
    "func.jvp": lambda x: torch.func.jvp(other_loss, (x,), (torch.ones(x.shape),)),
    "shared": lambda x: (x.is_shared(), x.share_memory_().is_shared(), x + 0),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("reader", READERS)
def test_any_first_use_gives_the_values(reader):
    assert_alike(lambda outputs, _: READERS[reader](outputs.logits))


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.numpy()).square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * x / x.numel()


def edited(logits):
    logits[..., 5] = -9.0
    logits[0].mul_(2)
    return other_loss(logits.div_(3))


def ratio(logits, mode):
    with mode:
        old = logits.double()
    assert not old.requires_grad
    return (logits[:, 1:] - old[:, 1:].clone()).exp().mean()


LOSSES = {
    "plain": other_loss,
    "widened": lambda x: other_loss(x.double()).float(),
    "views": lambda x: other_loss(x[:, 1:].transpose(0, 1)),
    "edited": edited,
    "function": Squares.apply,
    "no_grad first": lambda x: ratio(x, torch.no_grad()),
    "inference_mode first": lambda x: ratio(x, torch.inference_mode()),
    "autocast": torch.autocast("cpu", torch.bfloat16)(other_loss),
    "checkpoint": lambda x: checkpoint(other_loss, x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(other_loss, x, use_reentrant=True),
    "compiled": torch.compile(other_loss, fullgraph=True, backend="aot_eager"),
    "compiled edit": torch.compile(
        lambda x: other_loss(x.mul_(2)), fullgraph=True, backend="aot_eager"
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_another_loss_on_them_trains_alike(loss):
    def use(outputs, _):
        total = outputs.loss + LOSSES[loss](outputs.logits)
        total.backward()
        return total, outputs.logits + 0

    assert_alike(use, "gemma2")


@pytest.mark.parametrize("family", ["llama", "granite", "phi"])
def test_a_loss_on_them_alone(family):
    assert_alike(lambda outputs, _: other_loss(outputs.logits).backward(), family)


def hooked(outputs, _):
    seen = []
    outputs.logits.register_hook(lambda grad: seen.append(grad) or grad.clamp(min=-0.01))
    loss = outputs.loss
    outputs.logits = None
    loss.backward()
    return seen


def retained(outputs, _):
    outputs.logits.retain_grad()
    (3 * outputs.loss + other_loss(outputs.logits)).backward()
    return outputs.logits.grad


def as_input_of_backward(outputs, _):
    outputs.loss.backward(inputs=[outputs.logits])
    return outputs.logits.grad


def hooked_and_edited(outputs, _):
    outputs.logits.register_hook(lambda grad: 2 * grad)
    outputs.logits.detach().zero_()
    outputs.loss.backward()


def hooked_in_a_compiled_function(outputs, _):
    torch.compile(lambda x: x.register_hook(lambda grad: 2 * grad), backend="eager")(outputs.logits)
    outputs.loss.backward()


def node_hooked(outputs, _):
    outputs.logits.grad_fn.register_prehook(lambda grads: (2 * grads[0],))
    outputs.loss.backward()


def by_autograd_grad(outputs, model):
    return torch.autograd.grad(outputs.loss, [outputs.logits, model.lm_head.weight])


def by_gradient_edge(outputs, _):
    return torch.autograd.grad(outputs.loss, torch.autograd.graph.get_gradient_edge(outputs.logits))


def penalised(outputs, model):
    (grad,) = torch.autograd.grad(outputs.loss, outputs.logits, create_graph=True)
    (100 * grad.square().sum()).backward()


@pytest.mark.parametrize("family", ["gemma2", "phi"])
@pytest.mark.parametrize(
    "use",
    [
        hooked,
        retained,
        as_input_of_backward,
        hooked_and_edited,
        hooked_in_a_compiled_function,
        node_hooked,
        by_autograd_grad,
        by_gradient_edge,
        penalised,
    ],
)
def test_the_loss_s_gradient_passes_through_them(use, family):
    assert_alike(use, family)


def test_a_model_that_widens_them_itself():
    assert_alike(hooked, "mamba")


def test_double_backward_through_the_head():
    def use(outputs, model):
        weight = model.lm_head.weight
        (grad,) = torch.autograd.grad(other_loss(outputs.logits), weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)

    assert_alike(use)


def test_a_retained_graph_keeps_them():
    def use(outputs, _):
        outputs.loss /= 2
        outputs.loss.backward(retain_graph=True)
        other_loss(outputs.logits).backward()
        return outputs.logits

    assert_alike(use)


def test_a_widened_copy_is_one_of_its_own():
    def use(outputs, _):
        logits, widened = outputs.logits, outputs.logits.double()
        logits.zero_()
        return logits, widened.float()

    assert_alike(use)


def test_in_a_tuple():
    actual, expected = (run(model, return_dict=False)[1] for model in _pair("granite"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", ["gemma2", "qwen3"])
def test_func_grad_of_the_loss(family):
    def loss(parameters, model):
        return torch.func.functional_call(model, parameters, (ids,), {"labels": ids}).loss

    ids = tokens()
    grads = (torch.func.grad(loss)(dict(m.named_parameters()), m) for m in _pair(family))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("autocast", [False, True])
def test_accuracy_in_bf16(device, autocast):
    exact = build("gemma2", device, torch.bfloat16, vocab_size=131, **SMALL).float()
    plain = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    optimize(ours := copy.deepcopy(plain))
    results = []
    for model in (ours, exact, plain):
        with torch.autocast(device, torch.bfloat16, autocast and model is not exact):
            outputs = run(model)
        outputs.logits.retain_grad()
        (outputs.loss + other_loss(outputs.logits.float())).backward()
        results.append((outputs.logits.detach(), outputs.logits.grad, model.lm_head.weight.grad))
    for trio in zip(*results, strict=True):
        assert trio[0].dtype == trio[2].dtype
        assert_accurate(*trio, 3)


def step_fused(model, _):
    run(model).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()


def replace_data(model, _):
    model.lm_head.weight.data = model.lm_head.weight.data.double()


CHANGES = {
    "backward": lambda model, outputs: outputs.loss.backward(),
    "another call's step": step_fused,
    "one element": lambda model, _: model.lm_head.weight.detach()[3, 7].add_(1),
    "data": lambda model, _: model.lm_head.weight.data.add_(1),
    "a row's data": lambda model, _: model.lm_head.weight.data[77].zero_(),
    "a column's data": lambda model, _: model.lm_head.weight.data[:, 9].zero_(),
    "the bias's data": lambda model, _: model.lm_head.bias.data[5].add_(1),
    "new data": replace_data,
    "hidden states": lambda _, outputs: outputs.hidden_states[-1].zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_they_never_come_from_newer_tensors(device, change):
    model = copy.deepcopy(_pair("phi")[0]).to(device, torch.bfloat16)
    used, unused = (run(model, output_hidden_states=True) for _ in range(2))
    expected, widened = used.logits.detach().clone(), unused.logits.float()
    CHANGES[change](model, unused)
    assert torch.equal(used.logits, expected)
    for logits in (unused.logits, widened):
        with pytest.raises(RuntimeError, match=f"since.*{REMEDY}"):
            logits.argmax(-1)
    assert "never computed" in repr(unused)


@pytest.mark.parametrize("kept", ["detach", "clone", "float"])
def test_a_copy_outlasts_the_step(kept):
    model = copy.deepcopy(_pair("llama")[0]).bfloat16()
    outputs, expected = run(model), run(model).logits.detach()
    with torch.no_grad():
        logits = getattr(outputs.logits, kept)()
    step_fused(model, None)
    assert torch.equal(logits.bfloat16(), expected)


def test_native_code_gets_no_null_pointer():
    logits, alias = run(_pair("llama")[0]).logits, torch.zeros(())
    alias.data = logits
    for read in (lambda: torch.utils.dlpack.to_dlpack(logits), alias.sum):
        with pytest.raises(RuntimeError, match=r"logits.contiguous\(\)"):
            read()


def test_a_profiler_can_record_their_shape(capfd):
    with torch.profiler.profile(record_shapes=True):
        run(_pair("llama")[0]).loss.backward()
    assert "Exception" not in capfd.readouterr().err


def test_the_usual_step_computes_none_and_keeps_nothing():
    accelerate = pytest.importorskip("accelerate.utils")
    model, kept = copy.deepcopy(_pair("gemma2")[0]).bfloat16(), []
    model.model.register_forward_hook(
        lambda module, args, out: kept.append(weakref.ref(out[0].untyped_storage()))
    )

    def train():
        kept.append(accelerate.convert_to_fp32(run(model)))
        kept[-1].loss.backward()

    made = calls(train)
    assert made["_project"] == 2 and not made.keys() & {"gemm", "aten::item", "aten::equal"}
    hidden, outputs = kept
    assert hidden() is None and outputs.logits.dtype == torch.float32


def test_a_compiled_model_refuses_every_use():
    model = pair(num_hidden_layers=0, use_cache=False)[0]
    model.compile(fullgraph=True, backend="aot_eager")
    logits = run(model).logits.float()
    assert logits.shape == (*tokens().shape, model.config.vocab_size)
    for use in (other_loss, torch.tensor, np.asarray, Squares.apply, lambda x: x.requires_grad):
        with pytest.raises(RuntimeError, match=f"compiled.*{REMEDY}"):
            use(logits)
    assert run(model, labels=torch.full_like(tokens(), -100)).loss.isnan()
    with pytest.raises(RuntimeError, match="label is out of bounds"):
        run(model, labels=torch.full_like(tokens(), 128))


@pytest.mark.parametrize("label", [-1, 128, 2**32 + 5])
@pytest.mark.parametrize("inputs", [{}, {"num_items_in_batch": 3}], ids=["mean", "sum"])
def test_a_label_out_of_range_stops_the_model(label, inputs):
    (ours, plain), labels = _pair("llama"), tokens()
    labels[1, 7] = label
    with pytest.raises(IndexError, match="out of bounds"):
        run(plain, labels=labels, **inputs)
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(ours, labels=labels, **inputs)


WRONG_LABEL = """
import sys, torch
from tests.support.optimized_models import pair, tokens
model, ids = pair(num_hidden_layers=1, use_cache=False)[0], tokens("cuda")
model.to("cuda", torch.bfloat16)
if sys.argv[1] == "compiled":
    model.compile(fullgraph=True)
wrong = ids + 128 * (torch.arange(ids.shape[1], device="cuda") == 7)
model(input_ids=ids, labels=ids).loss.backward()
torch.cuda.set_sync_debug_mode("error")
model(input_ids=ids, labels=ids).loss.backward()
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
print("trained", flush=True)
model(input_ids=ids, labels=wrong).loss.item()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_label_out_of_range_stops_the_gpu_without_a_wait(mode, pytestconfig):
    command = sys.executable, "-c", WRONG_LABEL, mode
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert "trained" in result.stdout and result.returncode, result.stderr
    assert "label is out of bounds" in result.stderr + result.stdout


@pytest.mark.parametrize("inputs", [{}, {"num_items_in_batch": 3}], ids=["mean", "sum"])
def test_a_batch_in_which_no_label_counts(inputs):
    labels = torch.full_like(tokens(), -100)
    steps = (step(model, tokens(), labels=labels, **inputs) for model in _pair("llama"))
    torch.testing.assert_close(*steps, rtol=0, atol=0, equal_nan=True)


def set_loss(monkeypatch, model, loss):
    monkeypatch.setitem(transformers.modeling_utils.LOSS_MAPPING, model.loss_type, loss)


def with_accuracy(logits, labels):
    with torch.no_grad():
        confidence = logits.float().softmax(-1).amax()
    return F.cross_entropy(logits.view(-1, 128), labels) * confidence


def edited_after_flattening(logits, labels):
    rows = logits.view(-1, 128)
    logits[..., 3] = 0
    return F.cross_entropy(rows, labels)


MODELS_LOSSES = {
    "no cross-entropy": lambda x, _: other_loss(x[:, :-1]) + (x * x).mean(),
    "and more": lambda x, y: F.cross_entropy(x.view(-1, 128), y) + other_loss(x),
    "smoothed": lambda x, y: F.cross_entropy(x.view(-1, 128), y, label_smoothing=0.1),
    "a class ignored": lambda x, y: F.cross_entropy(x.view(-1, 128), y, ignore_index=int(y[0])),
    "bytes": lambda x, y: F.cross_entropy(x.view(-1, 128), y.byte()),
    "each token": lambda x, y: F.cross_entropy(x.view(-1, 128), y, reduction="none").norm(),
    "no_grad": with_accuracy,
    "edited": edited_after_flattening,
}


@pytest.mark.parametrize("name", MODELS_LOSSES)
def test_other_losses_in_the_model_s_code(monkeypatch, name):
    loss = MODELS_LOSSES[name]
    set_loss(
        monkeypatch, _pair("llama")[0], lambda logits, labels, **_: loss(logits, labels.view(-1))
    )
    assert_alike(retained)


def test_the_loss_has_autocast_s_dtype(monkeypatch):
    def loss(logits, labels, **_):
        return F.cross_entropy(logits.view(-1, 128), labels.view(-1))

    set_loss(monkeypatch, _pair("llama")[0], loss)
    with torch.autocast("cpu", torch.bfloat16):
        losses = [run(model).loss for model in _pair("llama")]
    torch.testing.assert_close(*losses, rtol=3e-3, atol=0)


def test_what_the_model_s_code_cannot_do_with_them(monkeypatch):
    model = _pair("llama")[0]
    set_loss(monkeypatch, model, lambda logits, **_: Squares.apply(logits))
    with pytest.raises(RuntimeError, match=f"autograd function.*{REMEDY}"):
        run(model)
    set_loss(monkeypatch, model, lambda logits, **_: other_loss(logits / 2))
    with pytest.raises(RuntimeError, match=f"gradient.*{REMEDY}"):
        run(model).logits.retain_grad()


def test_a_user_s_loss_function_gets_a_plain_tensor():
    models = copy.deepcopy(_pair("llama"))
    for model in models:
        model.loss_function = lambda logits, **_: Squares.apply(logits)
    assert_steps_alike(*models)


def test_a_resized_head_makes_no_logits_either():
    models = copy.deepcopy(_pair("llama"))
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(131, mean_resizing=False)
    assert_steps_alike(*models)
    assert calls(lambda: step(models[0], tokens()))["linear_cross_entropy"] == 1


def test_under_wrappers_on_two_ranks(tmp_path, pytestconfig):
    command = sys.executable, "-m", "tests.models.wrapped_logits", tmp_path
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, check=True, timeout=600, cwd=pytestconfig.rootpath, env=without_gpu)
