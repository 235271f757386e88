"""A Llama-style model that runs on torch_hopper's ops or on PyTorch's, with the same weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_hopper

EPS = 1e-5


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    length: int
    batch: int
    vocabulary: int = 256


SIZES = {
    "tiny": Config(layers=2, width=64, heads=2, kv_heads=1, hidden=128, length=64, batch=8),
    "small": Config(layers=4, width=512, heads=8, kv_heads=2, hidden=1408, length=1024, batch=16),
    "1b": Config(
        16, width=2048, heads=16, kv_heads=8, hidden=7168, length=8192, batch=1, vocabulary=32000
    ),
}


class TorchOps:
    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight)

    def mlp(self, x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
        gate, up = self.linear(x, gate_and_up).chunk(2, -1)
        return self.linear(F.silu(gate) * up, down)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + x
        return F.rms_norm(residual, weight.shape, weight, EPS).to(x.dtype), residual

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )

    def loss(self, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, head).flatten(0, 1).float(), targets.flatten())


class HopperOps(TorchOps):
    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch_hopper.linear(x, weight)

    def mlp(self, x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
        return torch_hopper.mlp(x, gate_and_up, down, activation="swiglu")

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch_hopper.add_rms_norm(x, residual, weight, eps=EPS)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch_hopper.rope(x, cos, sin)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch_hopper.fmha(q, k, v, causal=True)

    def loss(self, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return torch_hopper.linear_cross_entropy(x, head, targets)


class Fp8Ops(HopperOps):
    def mlp(self, x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
        return torch_hopper.mlp(x, gate_and_up, down, activation="swiglu", fp8_recipe="row")

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch_hopper.fp8_linear(x, weight)


OPS = {"hopper": HopperOps(), "fp8": Fp8Ops(), "torch": TorchOps()}


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) * 0.02)


class Block(nn.Module):
    def __init__(self, config: Config, ops: TorchOps) -> None:
        super().__init__()
        self.ops, self.heads, width = (
            ops,
            (config.heads, config.kv_heads, config.kv_heads),
            config.width,
        )
        self.attention_norm, self.mlp_norm = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.qkv, self.out = (
            matrix(sum(self.heads) * width // config.heads, width),
            matrix(width, width),
        )
        self.gate_and_up, self.down = matrix(2 * config.hidden, width), matrix(width, config.hidden)

    def forward(
        self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns its output and the residual apart, so that the next norm adds them."""
        ops = self.ops
        x, residual = ops.add_norm(x, residual, self.attention_norm)
        q, k, v = ops.linear(x, self.qkv).unflatten(-1, (sum(self.heads), -1)).split(self.heads, -2)
        x = ops.attention(ops.rope(q, cos, sin), ops.rope(k, cos, sin), v)
        x, residual = ops.add_norm(ops.linear(x.flatten(-2), self.out), residual, self.mlp_norm)
        return ops.mlp(x, self.gate_and_up, self.down), residual


class Llama(nn.Module):
    """Expects bf16 autocast. The weights and the residual stream stay in fp32."""

    def __init__(self, config: Config, ops: str) -> None:
        super().__init__()
        self.ops = OPS[ops]
        self.embedding, self.head = (matrix(config.vocabulary, config.width) for _ in range(2))
        self.blocks = nn.ModuleList(Block(config, self.ops) for _ in range(config.layers))
        self.norm = nn.Parameter(torch.ones(config.width))
        frequencies = 10_000 ** -torch.arange(0, 1, 2 * config.heads / config.width)
        angles = torch.outer(torch.arange(config.length), frequencies)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        residual = F.embedding(tokens[:, :-1], self.embedding)
        x = torch.zeros_like(residual, dtype=torch.bfloat16)
        for block in self.blocks:
            x, residual = block(x, residual, self.cos, self.sin)
        return self.loss(x, residual, tokens[:, 1:])

    def loss(self, x: Tensor, residual: Tensor, targets: Tensor) -> Tensor:
        return self.ops.loss(self.ops.add_norm(x, residual, self.norm)[0], self.head, targets)

    def compile_parts(self) -> None:
        """All blocks share one graph, which compiles much faster than the whole model."""
        for block in self.blocks:
            block.compile(fullgraph=True)
        self.loss = torch.compile(self.loss, fullgraph=True)
