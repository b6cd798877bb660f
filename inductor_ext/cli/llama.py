"""A LLaMA with random weights, written as a user would write it. The compiler knows nothing of this file."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    vocabulary: int
    tied_embeddings: bool = False
    rope_base: float = 10_000.0
    max_tokens: int = 8192

    @property
    def head_width(self) -> int:
        return self.width // self.heads


SIZES = {
    # The toy's feed-forward width is unaligned on purpose.
    "toy": Config(3, 256, 8, 4, 23, 256, max_tokens=128),
    "135m": Config(30, 576, 9, 3, 1536, 49152, tied_embeddings=True, rope_base=100_000.0),
    "1b": Config(16, 2048, 32, 8, 8192, 128256, tied_embeddings=True, rope_base=500_000.0),
    "8b": Config(32, 4096, 32, 8, 14336, 128256, rope_base=500_000.0),
}
"""Beside the toy, the shapes of SmolLM2-135M, Llama-3.2-1B and Llama-3-8B."""


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # Weights of one would hide a kernel that forgets them.
        self.weight = nn.Parameter(torch.empty(width).uniform_(0.5, 1.5))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)
        return normed.type_as(x) * self.weight


def rotary_table(config: Config) -> Tensor:
    """The cosine and sine for each position and each pair of a head's columns."""
    frequencies = config.rope_base ** -(torch.arange(0, config.head_width, 2) / config.head_width)
    angles = torch.outer(torch.arange(config.max_tokens).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Interleaved rotary embedding of `[batch, tokens, heads, head_width]`."""
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    cos, sin = table[:, None, :, 0], table[:, None, :, 1]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(3).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.query = nn.Linear(config.width, config.width, bias=False)
        self.key = nn.Linear(config.width, config.kv_heads * config.head_width, bias=False)
        self.value = nn.Linear(config.width, config.kv_heads * config.head_width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        q = rotate(self.query(x).view(batch, tokens, -1, self.head_width), table)
        k = rotate(self.key(x).view(batch, tokens, -1, self.head_width), table)
        v = self.value(x).view(batch, tokens, -1, self.head_width)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(y.transpose(1, 2).reshape(batch, tokens, width))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.ffn_width, bias=False)
        self.up = nn.Linear(config.width, config.ffn_width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(config.width), Attention(config)
        self.ffn_norm, self.ffn = RMSNorm(config.width), FeedForward(config)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), table)
        return x + self.ffn(self.ffn_norm(x))


class Llama(nn.Module):
    table: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        # Small embeddings leave the logits to depend on the layers.
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width)
        self.output = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied_embeddings:
            self.output.weight = self.embedding.weight
        self.register_buffer("table", rotary_table(config), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Prefill: the logits after each of `[batch, tokens]`."""
        x, table = self.embedding(tokens), self.table[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x, table)
        return self.output(self.norm(x))


def build(config: Config, device: torch.device | str) -> Llama:
    """A float16 model for inference."""
    with torch.device(device):
        return Llama(config).half().requires_grad_(False)
