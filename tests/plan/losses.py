"""A head and its loss, as people write them. Each takes hidden states, a weight and labels."""

import torch
import torch.nn.functional as F


def wide(z):
    return z if z.dtype == torch.float64 else z.float()


def flat_loss(z, labels, **settings):
    return F.cross_entropy(wide(z).reshape(-1, z.shape[-1]), labels.reshape(-1), **settings)


def class_weights(z):
    return torch.arange(z.shape[-1], device=z.device, dtype=wide(z).dtype) % 7 / 4 + 0.5


def log_probabilities(z, labels):
    return wide(z).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)


def all_at_once(x, w, labels):
    z = torch.tanh(F.linear(x, w) / 3) * 3
    return flat_loss(z[:, :-1], labels[:, 1:], weight=class_weights(z), label_smoothing=0.1)


def by_arange(x, w, labels):
    logp = wide(F.linear(x, w)).flatten(0, 1).log_softmax(-1)
    return -logp[torch.arange(len(logp), device=x.device), labels.flatten()].mean()


def with_entropy(x, w, labels):
    logp = wide(z := F.linear(x, w)).log_softmax(-1)
    return flat_loss(z, labels) + 0.1 * (logp.exp() * logp).sum(-1).mean()


def with_z_loss(x, w, labels):
    z = wide(F.linear(x, w))
    return flat_loss(z, labels) + 1e-2 * z.logsumexp(-1).square().mean()


def with_a_learned_scale(x, w, labels):
    return flat_loss(wide(F.linear(x, w)) * wide(x[0, 0, 0]).sigmoid(), labels)


def with_mean_logits(x, w, labels):
    z = F.linear(x, w)[:, :-1]
    return flat_loss(z, labels[:, 1:]) + z[:1].detach().mean()


LOSSES = {
    "plain": lambda x, w, y: flat_loss(F.linear(x, w), y),
    "shifted, capped, weighted and smoothed": all_at_once,
    "summed, scaled, with a bias": lambda x, w, y: flat_loss(
        F.linear(x, w, w[:, 0]) * 0.5, y, reduction="sum"
    ),
    "unreduced, from shifted states": lambda x, w, y: flat_loss(
        F.linear(x[:, :-1], w), y[:, 1:], reduction="none"
    ),
    "classes in the middle": lambda x, w, y: F.cross_entropy(wide(F.linear(x, w)).transpose(1, 2), y),
    "gathered": lambda x, w, y: log_probabilities(F.linear(x, w)[:, :-1], y[:, 1:]),
    "indexed": by_arange,
    "with a z-loss": with_z_loss,
    "with entropy": with_entropy,
    "with a learned scale": with_a_learned_scale,
    "with mean logits": with_mean_logits,
}
