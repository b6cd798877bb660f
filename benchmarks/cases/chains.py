"""Chains of kernels so small that the host sets the pace. Each link is one launch for every compiler."""

import torch

from inductor_ext.measure.case import Case

_WIDTH = 64


def matmuls(x, weight, links):
    """Inductor calls the library."""
    for _ in range(links):
        x = x @ weight
    return x


def softmaxes(x, weight, links):
    """Inductor launches its own Triton kernels, and cannot fuse a row's reduction with a column's."""
    for link in range(links):
        x = (x + weight).softmax(link % 2)
    return x


def chain(fn, links):
    def inputs():
        return torch.randn(_WIDTH, _WIDTH).half(), (torch.randn(_WIDTH, _WIDTH) * _WIDTH**-0.5).half(), links

    return Case(f"{fn.__name__}-{links}", lambda: fn, inputs, ("launches",), {"claim": "all"}, links)


CHAINS = (chain(matmuls, 32), chain(softmaxes, 32))
