"""Sustained training steps of transformers' own models, with and without `optimize`.

The peers are SDPA with Inductor, and SDPA with Liger-Kernel where that is installed. Each of our
three ways is held to the faster peer, and our eager peak memory to the leaner one. Weights are
random and bf16, the optimizer is fused AdamW, and gradients are compared before a result counts.
"""

import argparse
import gc
import importlib.util
import itertools
import json
import statistics
from pathlib import Path

import torch
import transformers
from timing import elapsed_ms

import torch_hopper

WARM_STEPS, ROUNDS = 3, 5
# Random models magnify rounding: bf16 runs differ by up to 0.05, and fp8 by ten times that.
BF16_ERROR, FP8_ERROR = 0.15, 0.7
PEERS, OURS = ("inductor", "liger"), ("eager", "compiled", "fp8")


def sizes(kind, layers, width, hidden, heads, key_heads, dim, vocabulary, **more):
    return dict(
        model_type=kind,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=dim,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        use_cache=False,
        **more,
    )


LLAMA_1B = sizes("llama", 16, 2048, 8192, 32, 8, 64, 128256, tie_word_embeddings=True)
QWEN3 = sizes("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tie_word_embeddings=True)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_MOE = sizes("qwen3_moe", 4, 2048, 6144, 32, 4, 128, 151936, **EXPERTS)
# name: (configuration, batch, length)
MODELS = {
    "llama-1b": (LLAMA_1B, 2, 4096),
    "llama-1b-lora": (LLAMA_1B, 4, 512),
    "llama-8b-8-layers": (sizes("llama", 8, 4096, 14336, 32, 8, 128, 128256), 1, 8192),
    "qwen3-0.6b": (QWEN3, 4, 2048),
    "qwen3-moe-4-layers": (QWEN3_MOE, 4, 4096),
}


def build(name, contender, device, compiles_whole=False):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[name][0])
    with torch.device(device):
        base = model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name.endswith("lora"):
        import peft

        lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False)
    if contender == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(base)
    if contender in OURS:
        torch_hopper.optimize(base, fp8=contender == "fp8")
    if contender not in ("eager", "liger"):
        for part in [model] if compiles_whole else base.model.layers:
            part.compile()
    if contender == "inductor" and not compiles_whole:
        base.loss_function = torch.compile(base.loss_function)
    return model.train()


def stepper(model, name):
    config, *shape = MODELS[name]
    tokens = torch.randint(config["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
    tokens, trained = tokens.cuda(), [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)

    def step():
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def measure(name, contender, compiles_whole):
    """Milliseconds a step, peak GiB, and the first step's gradient of an early weight."""
    torch.compiler.reset(), gc.collect(), torch.cuda.empty_cache()
    model = build(name, contender, "cuda", compiles_whole)
    step = stepper(model, name)
    step()
    early = next(p for key, p in model.named_parameters() if "o_proj" in key and p.requires_grad)
    gradient = early.grad.float().cpu()
    for _ in range(WARM_STEPS):
        step()
    torch.cuda.reset_peak_memory_stats()
    ms = statistics.median(elapsed_ms(lambda: (step(), step())) / 2 for _ in range(ROUNDS))
    return ms, torch.cuda.max_memory_allocated() / 2**30, gradient


def ratios(runs):
    """For each group, the better peer's figure over ours on each model."""
    figures = {**{way: (way, "ms") for way in OURS}, "memory": ("eager", "gib")}
    groups = {}
    for (name, run), (group, (way, unit)) in itertools.product(runs.items(), figures.items()):
        peers = [run[peer][unit] for peer in PEERS if peer in run]
        if peers and way in run:
            groups.setdefault(group, {})[name] = {"ratio": min(peers) / run[way][unit]}
    return groups


def parse_arguments():
    known = [x for x in PEERS + OURS if x != "liger" or importlib.util.find_spec("liger_kernel")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=known, default=known)
    parser.add_argument("--whole", action="store_true", help="compile models, and not each layer")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    return parser.parse_args()


def main():
    arguments, runs, expected = parse_arguments(), {}, {}
    pairs = itertools.product(arguments.models, arguments.contenders)
    # Liger patches transformers itself, so it comes last.
    for name, contender in sorted(pairs, key=lambda pair: pair[1] == "liger"):
        ms, gib, gradient = measure(name, contender, arguments.whole)
        first = expected.setdefault(name, gradient)
        error = ((gradient - first).norm() / first.norm()).item()
        print(
            f"{name} {contender}: {ms:.1f} ms, {gib:.1f} GiB, gradient {error:.3f} off", flush=True
        )
        assert error < (FP8_ERROR if contender == "fp8" else BF16_ERROR), "the gradients differ"
        runs.setdefault(name, {})[contender] = {"ms": ms, "gib": gib, "error": error}
        if arguments.json:
            result = {"device": torch.cuda.get_device_name(), "runs": runs, **ratios(runs)}
            arguments.json.write_text(json.dumps(result))
    for group, cases in ratios(runs).items():
        values = [case["ratio"] for case in cases.values()]
        print(f"{group}: {statistics.geometric_mean(values):.3f}, worst {min(values):.3f}")


if __name__ == "__main__":
    main()
