"""A language model's head with its loss, and a step of LoRA.

Each returns a loss for every token. The error of one number would be above or below eager's by chance.
"""

import torch
import torch.nn.functional as F

from inductor_ext.cli import llama
from inductor_ext.measure.case import Case
from inductor_ext.measure.programs import head_inputs, token_losses

_RANK = 8


class Head(torch.nn.Module):
    """The hidden states are a parameter, so that they get a gradient as they would from a model."""

    def __init__(self, inputs, is_frozen):
        super().__init__()
        states, weight, _ = inputs
        self.states, self.weight = torch.nn.Parameter(states), torch.nn.Parameter(weight, not is_frozen)

    def forward(self, labels):
        return token_losses(self.states, self.weight, labels)


def scoring(tokens, width, vocabulary):
    inputs = head_inputs(tokens, width, vocabulary)
    return Case(f"scoring-{tokens}x{vocabulary}x{width}", lambda: token_losses, inputs, ("scoring",))


def head(tokens, width, vocabulary, is_frozen, chunk_loss):
    tag = f"{'chunked-' * chunk_loss}head-{'frozen' if is_frozen else 'trained'}"
    return Case(
        f"{tag}-{tokens}x{vocabulary}x{width}",
        lambda: Head(head_inputs(tokens, width, vocabulary)(), is_frozen),
        lambda: (torch.randint(vocabulary, (tokens,)),),
        (tag if chunk_loss else "head",),
        options={"chunk_loss": chunk_loss},
        trains=True,
    )


class Adapted(torch.nn.Module):
    """A frozen layer with an adapter in torch's default dtype, op for op as peft computes it."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, _RANK, bias=False)
        self.up = torch.nn.Linear(_RANK, base.out_features, bias=False)

    def forward(self, x):
        y = self.base(x)
        return (y + self.up(self.down(x.to(self.down.weight.dtype))) * 2).to(y.dtype)


class AdaptedLlama(torch.nn.Module):
    """With peft's defaults: adapters on Q and V. The result is the loss of each next token."""

    def __init__(self, config):
        super().__init__()
        self.model = llama.build(config, torch.get_default_device()).bfloat16()
        for attention in (layer.attention for layer in self.model.layers):
            attention.query, attention.value = Adapted(attention.query), Adapted(attention.value)

    def forward(self, tokens):
        logits = self.model(tokens)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(wide.flatten(0, 1), labels.flatten(), reduction="none")


def lora(size, tokens, config=None):
    config = config or llama.SIZES[size]
    return Case(
        f"llama_{size}-lora-{tokens}",
        lambda: AdaptedLlama(config),
        lambda: (torch.randint(config.vocabulary, (1, tokens)),),
        (f"{size}-lora",),
        trains=True,
    )


_SIZES = 8192, 4096, 128256
HEADS = (
    scoring(*_SIZES),
    *(head(*_SIZES, is_frozen, chunk_loss) for chunk_loss in (False, True) for is_frozen in (True, False)),
)
