"""Epilogues that store a tile more than once."""

import pytest
import torch

from tests.support.harness import F16, check, randn, weight
from tests.support.wrappers import inductors_kernels

pytestmark = pytest.mark.numerical


def test_repeated_heads_are_cast_in_the_kernel():
    def fn(x, w, scale):
        heads = (x @ w).view(24, 2, 1, 16) * scale
        return heads.expand(24, 2, 3, 16).reshape(24, 6, 16).to(F16)

    with inductors_kernels() as others:
        check(fn, randn(24, 32), weight(32, 32), randn(16, dtype=torch.float32))
    assert not others
