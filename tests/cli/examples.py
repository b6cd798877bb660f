"""Functions for the command line to name."""

import torch
from torch import nn


def small():
    return nn.Sequential(nn.Linear(32, 16), nn.ReLU()), torch.randn(8, 32)


def huge():
    """Its weights would take 275 GB."""
    return nn.Linear(2**18, 2**18, bias=False), (torch.randn(4096, 2**18),)


def without_inputs():
    return nn.Linear(4, 4)


def failing():
    raise RuntimeError("no checkpoint")


def mismatched():
    return nn.Linear(4, 4), torch.randn(2, 5)


def branching():
    return lambda x: x if x.sum() > 0 else -x, torch.randn(2)
