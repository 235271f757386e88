"""Fine-tunes a language model on a text, or on Python's own manual, with transformers' `Trainer`.

Without `--model` it trains a small Qwen3 from scratch on the text's bytes, and downloads nothing.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    Qwen3Config,
    Trainer,
    TrainingArguments,
    set_seed,
)

import torch_hopper


def parse_arguments() -> argparse.Namespace:
    parser, has_gpu = argparse.ArgumentParser(description=__doc__), torch.cuda.is_available()
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--width", type=int, help="of the model that is trained from scratch")
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    parser.add_argument("--ops", choices=["torch", "hopper", "fp8"], default="hopper")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="needs peft")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--output", help="a folder for the trained model")
    return parser.parse_args()


def model_and_tokens(name: str | None, width: int, text: str) -> tuple[PreTrainedModel, list[int]]:
    if name:
        tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokens
    config = Qwen3Config(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=width // 32,
        num_key_value_heads=width // 64,
        head_dim=64,
    )
    return AutoModelForCausalLM.from_config(config), list(text.encode())


def main() -> None:
    arguments = parse_arguments()
    width, length = (2048, 1024) if arguments.device == "cuda" else (64, 32)
    set_seed(0)
    text = arguments.text.read_text("utf-8") if arguments.text else "".join(sorted(topics.values()))
    model, tokens = model_and_tokens(arguments.model, arguments.width or width, text)
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(task_type="CAUSAL_LM", r=arguments.lora, target_modules="all-linear")
        model = get_peft_model(model, lora)

    rows = torch.tensor(tokens).unfold(0, length, length)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=8,
            learning_rate=2e-5 if arguments.model and not arguments.lora else 3e-4,
            warmup_steps=arguments.steps // 4,
            bf16=True,
            use_cpu=arguments.device == "cpu",
            torch_compile=arguments.compile,
            logging_steps=10,
            save_strategy="no",
            disable_tqdm=True,
        )
        examples = [{"input_ids": row, "labels": row} for row in rows]
        trainer = Trainer(model, settings, train_dataset=examples)
        if arguments.ops != "torch":
            print(torch_hopper.optimize(trainer, fp8=arguments.ops == "fp8"))
        print(f"mean loss {trainer.train().training_loss:.4f}")
        if arguments.output:
            trainer.save_model(arguments.output)


if __name__ == "__main__":
    main()
