"""An optimised trainer logs, evaluates, saves and resumes as the plain one does."""

import copy
import math
import pickle
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import torch_hopper
from tests.support.optimized_models import calls
from tests.support.trainers import (
    KINDS,
    assert_ran_alike,
    build,  # noqa: F401
    metrics,
    model,
    run,
    transformers,
    trl,
)
from torch_hopper import optimize, restore
from torch_hopper.models.restoration import is_optimized
from torch_hopper.models.trainers.token_head import KIND
from torch_hopper.models.trainers.trainer import models_of

# ruff: noqa: F811
ROOT = Path(__file__).parents[2]
MODELS = {
    "dpo": ["ref_model."],
    "grpo": ["ref_model.", "reward_funcs.1."],
    "distillation": ["teacher_models."],
}


def lora(**settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **settings)
    return {"peft_config": config}


def one_step(trainer):
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    trainer.model.train()
    return lambda: trainer.compute_loss(trainer.model, dict(batch))


def ops_of_a_step(trainer):
    step = one_step(trainer)
    return calls(lambda: step().backward())


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_that_of_the_plain_trainer(build, device, kind):
    build.device = device
    ours, plain, report = build.pair(kind, gradient_accumulation_steps=1 + (kind == "sft"))
    if device == "cuda" and kind in ("grpo", "distillation"):  # rounding changes the samples
        assert metrics(ours)["entropy 0"] == pytest.approx(metrics(plain)["entropy 0"], rel=0.05)
        assert metrics(ours)["grad_norm 1"] == pytest.approx(metrics(plain)["grad_norm 1"], rel=0.5)
    else:
        assert_ran_alike(ours, plain)
    for prefix in ("", *MODELS.get(kind, ())):
        assert report.fused[f"{prefix}model.layers.0"] == "decoder layer"
    assert type(ours.optimizer.optimizer) is torch_hopper.optim.AdamW
    assert (report.fused.get("lm_head") == KIND) == (kind in ("sft", "dpo", "grpo"))
    assert ("loss without logits" in str(report)) == (kind == "trainer")
    assert set(report.skipped) == ({"the loss"} if kind == "distillation" else set())


def with_model(**settings):
    return lambda: {"model": model(**settings)}


EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("kind", "parts", "settings"),
    [
        ("sft", dict, {"loss_type": "dft", "max_grad_norm": 0}),
        ("sft", with_model(family="gemma2", final_logit_softcapping=3.0), {}),
        ("sft", with_model(family="qwen3_moe", **EXPERTS), {"router_aux_loss_coef": 0.1}),
        ("dpo", dict, {"use_weighting": True}),
        ("sft", partial(lora, modules_to_save=["lm_head"]), {"packing": True, "max_length": 32}),
        ("dpo", lora, {}),
    ],
    ids=["dft", "softcap", "experts", "weighting", "packed", "lora"],
)
def test_other_settings(build, device, kind, parts, settings):
    build.device = device
    ours, plain, report = build.pair(kind, parts, **settings)
    assert_ran_alike(ours, plain)
    assert KIND in report.fused.values() and "TRL's own" not in str(report)
    assert ("the padding" in report.skipped) == ("router_aux_loss_coef" in settings)


@pytest.mark.gpu
def test_fp16_with_its_gradient_scaler(build):
    build.device = "cuda"
    ours, plain, report = build.pair("sft", fp16=True)
    assert_ran_alike(ours, plain)
    assert "optimizer" in report.fused


@pytest.mark.parametrize(
    ("parts", "settings", "fp8"),
    [(dict, {}, True), (lora, {}, False), (dict, {"precompute_ref_log_probs": True}, False)],
    ids=["reference", "lora", "precomputed"],
)
def test_the_first_loss_of_dpo_is_ln_2(build, device, parts, settings, fp8):
    build.device = device
    trainer = build("dpo", parts(), bf16=True, max_steps=1, beta=10.0, **settings)
    assert bool(optimize(trainer, fp8=fp8).without_fp8) == fp8
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=2e-4)


@pytest.mark.parametrize(("kind", "parts"), [("grpo", lora), ("dpo", dict)], ids=["grpo", "dpo"])
def test_a_call_outside_autocast_stays_in_fp32(build, device, kind, parts):
    """Under PEFT it generates that way. Beside a reference it evaluates so before training."""
    build.device = device
    optimize(trainer := build(kind, parts(), bf16=True, max_steps=1))
    trainer.evaluate() if kind == "dpo" else trainer.train()
    tokens = torch.ones(2, 5, dtype=torch.long, device=device)
    backbone = trainer.model.get_decoder()
    with torch.no_grad():
        assert "fmha" not in calls(lambda: backbone(tokens))
        with trainer.accelerator.autocast():
            assert "fmha" in calls(lambda: backbone(tokens))
        assert "fmha" in calls(lambda: backbone.bfloat16()(tokens))


@pytest.mark.counts_calls
@pytest.mark.parametrize(
    ("kind", "parts", "recomputes"), [("sft", dict, 0), ("dpo", dict, 1), ("dpo", lora, 0)]
)
def test_logits_are_computed_twice_only_where_they_must_be(build, kind, parts, recomputes):
    optimize(trainer := build(kind, parts()))
    ops = ops_of_a_step(trainer)
    assert ops["_token_metrics"] == 1 + (kind == "dpo")
    assert ops["_logit_statistics_backward"] == recomputes


def test_the_plain_trainers_conversion_to_fp32_makes_no_logits(build):
    optimize(trainer := build("trainer", bf16=True, max_steps=1))
    with patch("torch_hopper.models.logit_formula.Formula.values") as values:
        assert calls(trainer.train)["linear_cross_entropy"] == 1
    assert not values.called


def test_checkpoints_resume_in_both_directions(build):
    saving = {"save_strategy": "steps", "save_steps": 1}
    ours, plain, _ = build.pair("sft", **saving)
    first = [f"{trainer.args.output_dir}/checkpoint-1" for trainer in (ours, plain)]
    states = [torch.load(f"{folder}/optimizer.pt") for folder in first]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    torch.testing.assert_close(states[0]["state"], states[1]["state"])
    assert len({open(f"{folder}/config.json").read() for folder in first}) == 1  # noqa: SIM115
    optimize(resumed := build("sft"))
    run(resumed, resume_from_checkpoint=first[1])
    assert_ran_alike(resumed, run(build("sft"), resume_from_checkpoint=first[0]))
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict())


def test_a_model_may_be_optimised_before_its_trainer_is_built(build):
    plain = run(build("sft"))
    for again in (False, True):
        optimize(early := model())
        trainer = build("sft", {"model": early})
        if again:
            assert optimize(trainer).fused["lm_head"] == KIND
        assert_ran_alike(run(trainer), plain)


def test_a_callback_sees_the_clipped_gradients(build):
    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            norms.append(torch.nn.utils.get_total_norm([x.grad for x in model.parameters()]).item())

    norms = []
    assert_ran_alike(*build.pair("trainer", lambda: {"callbacks": [Watcher()]})[:2])
    assert norms == pytest.approx([0.3] * 4, rel=1e-4)


def test_the_norm_covers_a_weight_that_is_unfrozen_later(build):
    class Unfreezing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.requires_grad_(True)

    def parts():
        (partly_frozen := model()).lm_head.requires_grad_(False)
        return {"model": partly_frozen, "callbacks": [Unfreezing()]}

    assert_ran_alike(*build.pair("trainer", parts)[:2])


@pytest.mark.gpu
def test_fsdp2_on_one_rank(tmp_path):
    launcher = "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    program = "-m", "tests.models.sharded_trainers", str(tmp_path)
    subprocess.run([sys.executable, "-m", *launcher, *program], check=True, cwd=ROOT)


def test_the_report_says_nothing_of_a_teachers_own_loss(build):
    assert set(optimize(build("distillation", bf16=True)).skipped) == {"the loss"}


def test_a_model_that_the_trainer_makes_is_optimised(build):
    trainer = build("trainer", {"model": None, "model_init": lambda: model()}, max_steps=1)
    optimize(trainer)
    first = trainer.model
    trainer.train()
    assert trainer.model is not first and is_optimized(trainer.model)


def test_restore_undoes_it_and_nothing_else_was_changed(build):
    scopes = [vars(trl.trainer.utils), vars(trl.DPOTrainer), vars(transformers.Trainer)]
    plain, trainer = (build("dpo", bf16=True) for _ in range(2))
    before = list(map(dict, scopes))
    optimize(trainer)
    optimize(trainer)
    assert before == list(map(dict, scopes))
    restore(trainer)
    assert type(trainer) is trl.DPOTrainer
    assert not any(map(is_optimized, models_of(trainer).values()))
    assert metrics(run(trainer)) == metrics(run(plain))


def test_restore_after_training_keeps_the_optimizers_state(build):
    trainer = build("dpo", precompute_ref_log_probs=True, max_steps=1)
    examples = trainer.train_dataset
    optimize(trainer)
    trainer.train()
    restore(trainer)
    assert type(trainer.optimizer.optimizer) is torch.optim.AdamW
    assert trainer.train_dataset is examples
    assert "the precomputed log-probabilities" in optimize(trainer).skipped
    trainer.train()
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {2}


def test_the_model_alone_can_be_optimised_compared_and_copied(build):
    trainer = build("sft")
    assert optimize(trainer.model).fused["lm_head"] == KIND
    comparison = torch_hopper.compare(trainer.model, one_step(trainer))
    assert comparison.ours.loss == pytest.approx(comparison.plain.loss, rel=1e-5)
    assert ops_of_a_step(trainer)["_token_metrics"] == 1
    tokens = torch.ones(1, 3, dtype=torch.long)
    for twin in (copy.deepcopy(trainer.model), pickle.loads(pickle.dumps(trainer.model))):
        assert torch.equal(twin(tokens).logits, trainer.model(tokens).logits)


@pytest.mark.parametrize(
    ("kind", "settings", "skip", "name"),
    [
        ("grpo", {"cast_lm_head_to_fp32": True}, (), "ref_model.lm_head"),
        ("dpo", {}, ["lm_head"], "ref_model.lm_head"),
        ("sft", {"label_smoothing_factor": 0.1}, (), "the loss"),
        ("trainer", {"label_smoothing_factor": 0.1}, (), "the loss"),
        ("trainer", {"optim": "sgd"}, (), "optimizer"),
    ],
)
def test_the_report_names_what_is_left(build, kind, settings, skip, name):
    report = optimize(build(kind, **settings), skip=skip)
    assert name in report.skipped and name not in report.fused
    assert name != "the loss" or "loss without logits" not in str(report)


def test_a_call_that_needs_more_runs_trls_kernels(build):
    plain, trainer = build("sft"), build("sft")
    report, tokens = optimize(trainer), torch.arange(12).view(2, 6)
    inputs = {"labels": tokens, "support_ids": torch.stack([tokens, tokens + 1], -1)}
    outputs = [x.model(tokens, fused_lm_head=True, **inputs).log_probs for x in (trainer, plain)]
    torch.testing.assert_close(*outputs)
    assert "support_ids" in report.skipped["lm_head"]


def test_a_version_of_trl_that_computes_otherwise_keeps_its_kernels(build):
    class Reordered(trl.kernels.ChunkedLogProbFunction):
        @classmethod
        def apply(cls, *args):
            log_probs, entropy, squares, *others = super().apply(*args)
            return log_probs, squares, entropy, *others

    with patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", Reordered):
        assert "version" in optimize(build("sft")).skipped["lm_head"]


def test_the_example_starts_at_ln_2_and_learns(build, monkeypatch, capsys):
    path = str(ROOT / "examples/preferences.py")
    monkeypatch.setattr("sys.argv", [path, "--device", "cpu", "--steps", "6"])
    runpy.run_path(path, run_name="__main__")
    first, last = map(float, re.findall(r"loss (\d\S+)", capsys.readouterr().out))
    assert first == pytest.approx(math.log(2), abs=1e-4) and last < first


def test_liger_is_refused(build):
    trainer = build("trainer")
    trainer.args.use_liger_kernel = True
    with pytest.raises(ValueError, match="use_liger_kernel"):
        optimize(trainer)


@pytest.mark.gpu
def test_a_trainer_in_fp32_is_left_alone(build):
    build.device = "cuda"
    ours, plain, report = partial(build.pair, bf16=False)("sft")
    assert_ran_alike(ours, plain)
    assert "bf16=True" in report.skipped[""]
