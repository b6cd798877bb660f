"""Programs that compute a matrix of all pairs and shrink it, for the forms and the benchmarks."""

import torch
import torch.nn.functional as F
from torch import Tensor


def narrow_layers(x: Tensor, *weights: Tensor) -> Tensor:
    for weight in weights[:-1]:
        x = F.linear(x, weight).relu()
    return F.linear(x, weights[-1])


def gaussian_sum(x: Tensor, y: Tensor, values: Tensor) -> Tensor:
    return torch.exp(-(x[:, None] - y).square().sum(-1)) @ values


def best_matches(queries: Tensor, documents: Tensor) -> Tensor:
    return torch.einsum("qd,nld->nql", queries, documents).amax(-1).sum(-1)


def top_scores(queries: Tensor, table: Tensor) -> Tensor:
    """Without their indices, which ties leave open."""
    return F.linear(queries, table).topk(8).values


def sampled_token(x: Tensor, weight: Tensor) -> Tensor:
    """One token of each row is sure to be drawn, so that the result can be compared."""
    rows, columns = (torch.arange(len(each), device=x.device) for each in (x, weight))
    logits = F.linear(x, weight).float() + 100 * (columns == 37 * rows[:, None] % len(weight))
    return torch.multinomial((logits / 0.7).softmax(-1), 1)
