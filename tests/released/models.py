"""Tiny models, as users make and store them. Pickles name these classes, so they stay here."""

import torch
from torch import nn

import torch_hopper

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


class Model(nn.Module):
    """Its graph holds every private op of d71064b's forward."""

    def __init__(self):
        super().__init__()
        self.norm = torch_hopper.nn.RMSNorm(16, weight_offset=1.0)
        self.qkv = torch_hopper.nn.Linear(16, 48, fp8_recipe="row")
        self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 16)
        self.last = nn.LayerNorm(16)
        torch_hopper.convert(self.bfloat16())

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).unbind(2)
        x = torch_hopper.fmha(*qkv, causal=True, softcap=9.0).flatten(2)
        weights = self.up.weight, self.down.weight, self.up.bias
        return self.last(torch_hopper.mlp(x, *weights, activation="swiglu"))


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(16, 32, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = nn.Linear(32, 16, bias=False), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Plain(nn.Module):
    """Of `torch.nn` alone."""

    def __init__(self):
        super().__init__()
        layers = nn.RMSNorm(16), GatedMlp(), nn.LayerNorm(16), nn.Linear(16, 32)
        self.layers = nn.Sequential(nn.Embedding(32, 16), *layers)

    def forward(self, input_ids, labels):
        logits = self.layers(input_ids).float()
        return {"loss": nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


class OfOurModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.experts = nn.Embedding(32, 16), torch_hopper.nn.Experts(2, 16, 16)
        self.criterion = torch_hopper.nn.LinearCrossEntropyLoss(z_loss=0.01)

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids.flatten())
        weights, indices = x[:, :2].float().softmax(-1).topk(2)
        x = self.experts(x, indices, weights)
        return {"loss": self.criterion(x, self.embedding.weight, labels.flatten()), "logits": x}


class Outputs(nn.Module):
    """Plain tensors, so that a program needs no class of transformers."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        return loss, self.model(input_ids=tokens, use_cache=False).logits


def randomised(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.dim() == 1), std=0.3)
    return model


def decoder(model_type, attention="sdpa", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    from torch_hopper.integrations.transformers import register

    register()
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **SIZES, **HEADS, **tokens, **settings)
    return AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation=attention
    )


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))


def after(change, model, **options):
    change(randomised(model), **options)
    return model


def converted_models():
    convert = torch_hopper.convert
    yield "converted_plain", after(convert, Plain().bfloat16())
    yield "converted_llama", after(convert, decoder("llama", "hopper"))
    yield "converted_gemma_fp8", after(convert, decoder("gemma", "hopper"), fp8=True)


def optimized_models():
    optimize = torch_hopper.optimize
    yield "our_modules", randomised(OfOurModules().bfloat16())
    yield "optimized_plain", after(optimize, Plain().bfloat16())
    yield "optimized_qwen3", after(optimize, decoder("qwen3"))
    yield "optimized_gemma2_fp8", after(optimize, decoder("gemma2", "eager"), fp8=True)
    yield "optimized_llama_lora", after(optimize, with_lora(decoder("llama")))
    yield "optimized_qwen3_moe", after(optimize, decoder("qwen3_moe", **EXPERTS))


def results(model, tokens):
    """Of a training step, and of inference."""
    loss = model.train()(input_ids=tokens, labels=tokens)["loss"]
    names, trained = zip(*(x for x in model.named_parameters() if x[1].requires_grad), strict=True)
    gradients = dict(zip(names, torch.autograd.grad(loss, trained), strict=True))
    with torch.no_grad():
        logits = model.eval()(input_ids=tokens, labels=tokens)["logits"]
    return {"loss": loss.detach(), "logits": logits, **gradients}
