"""Trainers of tiny random models, and how their runs are compared."""

import os
import random
import string
from unittest.mock import patch

import pytest
import torch

from torch_hopper import optimize

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402

WORDS = ["<pad>", "<eos>", " ", *string.ascii_lowercase]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 1,
}
GENERATING = {"max_completion_length": 4, "temperature": 0.8}
_TIMES = "time", "per_second"


def tokenizer():
    letters = tokenizers.models.BPE({word: index for index, word in enumerate(WORDS)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), pad_token="<pad>", eos_token="<eos>"
    )


def model(seed=0, kind=transformers.AutoModelForCausalLM, family="qwen3", **settings):
    torch.manual_seed(seed)
    return kind.from_config(transformers.AutoConfig.for_model(family, **SIZES | settings))


def reward_model(seed=0):
    return model(seed, transformers.AutoModelForSequenceClassification, num_labels=1)


def texts(*columns, **constants):
    generator = random.Random(0)

    def text():
        return "".join(generator.choices(WORDS[2:], k=generator.randint(3, 12)))

    rows = [{name: text() for name in columns} | constants for _ in range(12)]
    return datasets.Dataset.from_list(rows)


def rewards(completion_ids, **_):
    return [float(sum(tokens) % 5) for tokens in completion_ids]


def _plain(settings, parts):
    rows = torch.randint(len(WORDS), (12, 9), generator=torch.Generator().manual_seed(0))
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer, transformers.TrainingArguments(**settings), examples, {}


def _sft(settings, parts):
    return trl.SFTTrainer, trl.SFTConfig(**settings), texts("prompt", "completion"), {}


def _dpo(settings, parts):
    has_none = "peft_config" in parts or settings.get("precompute_ref_log_probs")
    examples, reference = texts("prompt", "chosen", "rejected"), None if has_none else model()
    return trl.DPOTrainer, trl.DPOConfig(**settings), examples, {"ref_model": reference}


def _reward(settings, parts):
    examples = texts("chosen", "rejected")
    return trl.RewardTrainer, trl.RewardConfig(**settings), examples, {"model": reward_model()}


def _grpo(settings, parts):
    model().save_pretrained(folder := f"{settings['output_dir']}/start")  # for its reference
    config = trl.GRPOConfig(**{"num_generations": 2, "beta": 0.1} | GENERATING | settings)
    judges = {"reward_funcs": [rewards, reward_model(2)]}
    judges["reward_processing_classes"] = [None, tokenizer()]
    return trl.GRPOTrainer, config, texts("prompt"), {"model": folder, **judges}


def _distillation(settings, parts):
    config = trl.DistillationConfig(**GENERATING | settings)
    return trl.DistillationTrainer, config, texts("prompt"), {"teacher_model": model(1)}


KINDS = {
    "trainer": _plain,
    "sft": _sft,
    "dpo": _dpo,
    "reward": _reward,
    "grpo": _grpo,
    "distillation": _distillation,
}


class Builder:
    """On the CPU its trainers compute in fp32, where ours differ from plain ones by little."""

    def __init__(self, folder, device="cpu"):
        self.folder, self.device, self._count = folder, device, 0

    def __call__(self, kind, parts=None, **settings):
        self._count += 1
        defaults = {
            "output_dir": str(self.folder / str(self._count)),
            "use_cpu": self.device == "cpu",
            "bf16": self.device == "cuda" and not settings.get("fp16"),
            "max_steps": 2,
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 12,
            "learning_rate": 1e-3,
            "adam_epsilon": 1e-4,  # or a gradient of rounding errors would take a full step
            "weight_decay": 0.1,
            "max_grad_norm": 0.3,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        trainer, config, examples, usual = KINDS[kind](defaults | settings, parts or {})
        given = {"model": model(), "processing_class": tokenizer()} | usual | (parts or {})
        torch.manual_seed(3)  # for adapters
        return trainer(args=config, train_dataset=examples, eval_dataset=examples, **given)

    def pair(self, kind, parts=dict, **settings):
        """An optimised trainer and a plain one, which have run; and the report."""
        plain = run(self(kind, parts(), **settings))
        report = optimize(ours := self(kind, parts(), **settings))
        return run(ours), plain, report


def run(trainer, **options):
    transformers.set_seed(4)
    trainer.train(**options)
    trainer.evaluate()
    return trainer


@pytest.fixture
def build(tmp_path):
    """accelerate keeps its settings in the environment. Under `CI`, TRL sends no telemetry."""
    with patch.dict(os.environ, CI="1"):
        yield Builder(tmp_path)


def metrics(trainer):
    return {
        f"{name} {index}": value
        for index, logs in enumerate(trainer.state.log_history)
        for name, value in logs.items()
        if not any(word in name for word in _TIMES)
    }


def assert_logged_alike(ours, plain):
    is_rounded = plain.args.bf16 or plain.args.fp16
    actual, expected = (metrics(x) for x in (ours, plain))
    if is_rounded:  # one token or one pair decides these
        actual, expected = ({k: x[k] for k in x if "accura" not in k} for x in (actual, expected))
    tolerance = 2e-2 if is_rounded else 1e-4
    assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance, nan_ok=True)


def assert_ran_alike(ours, plain):
    assert_logged_alike(ours, plain)
    is_rounded = plain.args.bf16 or plain.args.fp16
    weights = [trainer.model.state_dict() for trainer in (ours, plain)]
    torch.testing.assert_close(*weights, rtol=0, atol=4e-3 if is_rounded else 1e-5)
