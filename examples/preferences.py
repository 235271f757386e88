"""Teaches a language model to prefer words in their order, with TRL's `DPOTrainer`.

The text is Python's own manual. Without `--model` it trains a small Qwen3, and downloads nothing.
"""

import argparse
import copy
import tempfile
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    Qwen3Config,
    set_seed,
)
from trl import DPOConfig, DPOTrainer

import torch_hopper


def parse_arguments() -> argparse.Namespace:
    parser, has_gpu = argparse.ArgumentParser(description=__doc__), torch.cuda.is_available()
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--ops", choices=["torch", "hopper"], default="hopper")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    return parser.parse_args()


def model_and_tokenizer(name: str | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if name:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(name)
    config = Qwen3Config(
        vocab_size=384,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
    )
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(topics.values(), config.vocab_size, special_tokens=["<eos>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(learner.to_str()), eos_token="<eos>"
    )
    return AutoModelForCausalLM.from_config(config), tokenizer


def pairs(count: int) -> Dataset:
    """The rejected text has the words of the chosen one, backwards."""
    lines = [line.split() for line in "".join(sorted(topics.values())).splitlines()]
    rows = [
        {
            "prompt": " ".join(words[:2]),
            "chosen": " " + " ".join(words[2:]),
            "rejected": " " + " ".join(reversed(words[2:])),
        }
        for words in lines
        if len(words) > 5
    ]
    return Dataset.from_list(rows[:count])


def main() -> None:
    arguments = parse_arguments()
    set_seed(0)
    model, tokenizer = model_and_tokenizer(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        settings = DPOConfig(
            folder,
            max_steps=arguments.steps,
            learning_rate=1e-6 if arguments.model else 1e-3,
            use_cpu=arguments.device == "cpu",
            logging_first_step=True,
            logging_steps=max(arguments.steps // 5, 1),
            save_strategy="no",
        )
        trainer = DPOTrainer(
            model,
            copy.deepcopy(model),
            settings,
            train_dataset=pairs(8 * arguments.steps),
            processing_class=tokenizer,
        )
        if arguments.ops == "hopper":
            print(torch_hopper.optimize(trainer))
        trainer.train()
    losses = [logs["loss"] for logs in trainer.state.log_history if "loss" in logs]
    print(f"first loss {losses[0]:.4f} and last loss {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
