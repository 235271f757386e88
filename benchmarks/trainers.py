"""Tokens a second of TRL's trainers at their default settings, on Qwen3-0.6B's architecture.

    python benchmarks/trainers.py [--steps 8] [workload or contender ...]

The defaults are fp32 weights under bf16 autocast, checkpointing, and 8 padded examples a step. The
text is Python's manual, and padding is not counted. Weights are random, and the first losses are
compared. `liger` is `use_liger_kernel=True`, where that is installed. A model of one layer first
runs the same batches, so that no contender compiles, or plans for a new length, while it is timed.
The workloads are `sft` and `dpo`, and on request `sft-short` and `sft-lora`.
"""

import argparse
import copy
import gc
import importlib.util
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
import trl
from datasets import Dataset, disable_progress_bars

import torch_hopper

WARM_STEPS = 2
QWEN3 = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
WORKLOADS, CONTENDERS = ("sft", "dpo", "sft-short", "sft-lora"), ("plain", "hopper", "liger")
PREPARED = []


@cache
def sections():
    """Each is its paragraphs. The median has some 360 tokens, and over a tenth have 1,024."""
    split = re.split(r"\n\n(?=.+\n[-=*~]{4,}\n)", "\n\n".join(sorted(set(topics.values()))))
    return [paragraphs for text in split if len(paragraphs := text.split("\n\n")) > 2]


@cache
def tokenizer():
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(topics.values(), show_progress=False, special_tokens=["<eos>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(learner.to_str()), eos_token="<eos>"
    )


@cache
def examples(workload):
    """`sft-short` has the first four paragraphs of each section."""
    if workload != "dpo":
        end = 4 if workload == "sft-short" else None
        return Dataset.from_dict({"text": ["\n\n".join(x[:end]) for x in sections()]})
    prompts = ["\n\n".join(x[:2]) for x in sections()]
    answers = ["\n\n" + "\n\n".join(x[2:]) for x in sections()]
    others = answers[1:] + answers[:1]
    return Dataset.from_dict({"prompt": prompts, "chosen": answers, "rejected": others})


def build(workload, contender, steps, sizes):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes))
    kind, config, parts = trl.SFTTrainer, trl.SFTConfig, {}
    if workload == "dpo":
        kind, config, parts = trl.DPOTrainer, trl.DPOConfig, {"ref_model": copy.deepcopy(model)}
    elif workload == "sft-lora":
        from peft import LoraConfig

        parts = {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")}
    settings = config(
        tempfile.gettempdir(),  # nothing is saved
        max_steps=WARM_STEPS + steps,
        use_liger_kernel=contender == "liger",
        save_strategy="no",
        disable_tqdm=True,
    )
    data = {"train_dataset": examples(workload), "processing_class": tokenizer()}
    trainer = kind(model, args=settings, **data, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    if contender == "hopper":
        torch_hopper.optimize(trainer)
    return trainer


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.marks = trainer, []

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (WARM_STEPS, state.max_steps):
            torch.cuda.synchronize()
            self.marks.append((time.perf_counter(), self.trainer._total_train_tokens))
        control.should_log |= state.global_step == 1


def free_memory():
    gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()


def prepare(workload, contender, steps, sizes=QWEN3):
    """Builds the trainer that this process measures next."""
    os.environ["CI"] = "1"  # or TRL would send telemetry
    disable_progress_bars(), transformers.logging.set_verbosity_error(), free_memory()
    PREPARED.append(build(workload, contender, steps, sizes))


def measure():
    trainer = PREPARED.pop()
    trainer.add_callback(stopwatch := Stopwatch(trainer))
    trainer.train()
    seconds, tokens = (end - start for start, end in zip(*stopwatch.marks, strict=True))
    return {
        "rate": tokens / seconds,
        "ms": 1e3 * seconds / (trainer.args.max_steps - WARM_STEPS),
        "gib": torch.cuda.max_memory_allocated() / 2**30,
        "loss": trainer.state.log_history[0]["loss"],
    }


def warm_up(workloads, contender, steps, sizes):
    for workload in workloads:
        prepare(workload, contender, steps, sizes | {"num_hidden_layers": 1}), measure()
    free_memory()


def side_by_side(pools, function, work, *rest):
    for future in [pool.submit(function, work, name, *rest) for name, pool in pools.items()]:
        future.result()


def warmed_up(workloads, contenders, steps, sizes=QWEN3):
    """A process for each contender, as Liger patches transformers."""
    pools = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in contenders}
    side_by_side(pools, warm_up, workloads, steps, sizes)
    return pools


def compare(workload, pools, steps):
    side_by_side(pools, prepare, workload, steps)
    runs = {}
    for name, pool in pools.items():
        runs[name] = pool.submit(measure).result()
        figures = "{rate:,.0f} tokens/s, {ms:.1f} ms, {gib:.1f} GiB, first loss {loss:.4f}"
        print(workload, name, figures.format(**runs[name]), flush=True)
    ours = runs.pop("hopper", None)
    for peer, theirs in runs.items() if ours else ():
        print(f"{workload}: {ours['rate'] / theirs['rate']:.2f} times {peer}", flush=True)
        assert peer != "plain" or abs(ours["loss"] - theirs["loss"]) < 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wanted", nargs="*")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    if unknown := {*arguments.wanted} - {*WORKLOADS, *CONTENDERS}:
        parser.error(f"{sorted(unknown)} are not among {WORKLOADS + CONTENDERS}")
    installed = CONTENDERS if importlib.util.find_spec("liger_kernel") else CONTENDERS[:-1]
    workloads = [name for name in WORKLOADS if name in arguments.wanted] or WORKLOADS[:2]
    contenders = [name for name in CONTENDERS if name in arguments.wanted] or installed
    pools = warmed_up(workloads, contenders, arguments.steps)
    for workload in workloads:
        compare(workload, pools, arguments.steps)


if __name__ == "__main__":
    main()
