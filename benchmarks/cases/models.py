"""Whole models, with random weights."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from inductor_ext.cli import llama
from inductor_ext.measure.case import Case

_CACHED_TOKENS = 512


def prefill(size, tokens, config=None):
    config = config or llama.SIZES[size]
    return Case(
        f"llama_{size}-prefill-{tokens}",
        lambda: llama.build(config, torch.get_default_device()),
        lambda: (torch.randint(config.vocabulary, (1, tokens)),),
        (f"{size}-prefill-{'short' if tokens <= 512 else 'long'}",),
    )


def without_each_overlap(case):
    """The same with the early signal off, with the prefetch off, and with no dependent launch at all."""
    values = {"early-signal": "prefetch", "prefetch": "signal", "dependent-launch": False}
    return [
        replace(case, name=f"{case.name}-without-{part}", tags=("ablation",), options={"dependent_launch": x})
        for part, x in values.items()
    ]


def training(size, tokens, config=None):
    case = prefill(size, tokens, config)
    return replace(
        case,
        name=f"llama_{size}-training-{tokens}",
        function=lambda: case.function().requires_grad_(),
        tags=("training",),
        trains=True,
    )


class PaddedEncoder(torch.nn.Module):
    """transformers' ModernBERT, unmodified."""

    def __init__(self, **sizes):
        super().__init__()
        import transformers

        self.model = transformers.ModernBertModel(transformers.ModernBertConfig(**sizes))
        self.bfloat16().eval().requires_grad_(False)

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


def half_padded(rows, tokens, **sizes):
    def inputs():
        mask = (torch.arange(tokens) < tokens // 2).long().repeat(rows, 1)
        return torch.randint(1000, (rows, tokens)), mask

    return Case(f"modernbert-{rows}x{tokens}", lambda: PaddedEncoder(**sizes), inputs, ("padded-encoder",))


class Decoder(torch.nn.Module):
    """One token against a static cache that is full of random keys and values."""

    def __init__(self, config, cached_tokens):
        super().__init__()
        self.model = llama.build(config, torch.get_default_device())
        shape = 1, config.kv_heads, cached_tokens, config.head_width
        self.keys, self.values = (
            torch.nn.ParameterList(torch.randn(shape).half() for _ in range(config.layers)) for _ in "kv"
        )
        self.requires_grad_(False)

    def forward(self, token, position):
        model = self.model
        x, table = model.embedding(token), F.embedding(position, model.table.flatten(1)).view(1, -1, 2)
        for layer, keys, values in zip(model.layers, self.keys, self.values, strict=True):
            attention, normed = layer.attention, layer.attention_norm(x)
            q, k, v = (
                each(normed).view(1, 1, -1, attention.head_width)
                for each in (attention.query, attention.key, attention.value)
            )
            keys[:, :, position] = llama.rotate(k, table).transpose(1, 2)
            values[:, :, position] = v.transpose(1, 2)
            y = F.scaled_dot_product_attention(
                llama.rotate(q, table).transpose(1, 2), keys, values, enable_gqa=True
            )
            x = x + attention.out(y.reshape(1, 1, -1))
            x = x + layer.ffn(layer.ffn_norm(x))
        return model.output(model.norm(x))


def decoding(size, config=None, cached_tokens=_CACHED_TOKENS):
    config = config or llama.SIZES[size]
    return Case(
        f"llama_{size}-decoding",
        lambda: Decoder(config, cached_tokens),
        lambda: (torch.randint(config.vocabulary, (1, 1)), torch.tensor([cached_tokens - 1])),
        (f"{size}-decoding",),
    )
