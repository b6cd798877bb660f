"""Matrices of all pairs that are never stored."""

import torch
import torch.nn.functional as F

from benchmarks.cases.attention import windowed_and_capped
from inductor_ext.measure import pairs
from inductor_ext.measure.case import Case


def causal_silu(q, k, v):
    return (F.silu(q @ k.mT).tril() / k.shape[-2]) @ v


def nearest_distance(x, centres):
    return torch.cdist(x, centres).amin(1)


def contrastive_losses(a, b):
    logits, labels = a @ b.T * 10, torch.arange(len(a), device=a.device)
    return sum(F.cross_entropy(each, labels, reduction="none") for each in (logits, logits.T))


class Trained(torch.nn.Module):
    """A function whose arguments are all learnt."""

    def __init__(self, fn, arguments):
        super().__init__()
        self.fn, self.arguments = fn, torch.nn.ParameterList(arguments)

    def forward(self, scale):
        return self.fn(*self.arguments) * scale


def case(fn, *shapes, dtype=torch.bfloat16, trains=False, **options):
    def inputs():
        return tuple(torch.randn(shape, dtype=dtype) * shape[-1] ** -0.25 for shape in shapes)

    def scale():
        return (torch.ones((), dtype=dtype),)

    name = "-".join((fn.__name__, *("x".join(map(str, shape)) for shape in dict.fromkeys(shapes))))
    if trains:
        return Case(f"{name}-training", lambda: Trained(fn, inputs()), scale, options=options, trains=True)
    return Case(name, lambda: fn, inputs, options=options)


CASES = (
    case(causal_silu, *[(64, 2048, 64)] * 3),
    case(pairs.narrow_layers, (2**20, 64), (64, 64), (64, 64), (16, 64)),
    case(pairs.best_matches, (32, 128), (10_000, 300, 128)),
    case(pairs.top_scores, (256, 768), (10**6, 768)),
    case(nearest_distance, (65536, 128), (4096, 128), dtype=torch.float32),
    case(pairs.gaussian_sum, *[(32768, 3)] * 3, dtype=torch.float32),
    case(pairs.sampled_token, (64, 4096), (128256, 4096)),
    case(windowed_and_capped, *[(1, 16, 8192, 64)] * 3, trains=True),
    case(contrastive_losses, *[(16384, 512)] * 2, trains=True, chunk_loss=True),
)
