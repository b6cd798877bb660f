"""Whole models, with random weights."""

import torch

from benchmarks.case import Case
from inductor_ext.report import llama


def prefill(size, tokens, config=None):
    config = config or llama.SIZES[size]
    return Case(
        f"llama_{size}-prefill-{tokens}",
        lambda: llama.build(config, torch.get_default_device()),
        lambda: (torch.randint(config.vocabulary, (1, tokens)),),
        ("model",),
    )
