"""Epilogues that store a tile more than once."""

import pytest
import torch

from tests.support.harness import DEVICE, F16, check, languages, randn, weight
from tests.support.wrappers import inductors_kernels

pytestmark = pytest.mark.numerical


def test_repeated_heads_are_cast_in_the_kernel():
    def fn(x, w, scale):
        heads = (x @ w).view(24, 2, 1, 16) * scale
        return heads.expand(24, 2, 3, 16).reshape(24, 6, 16).to(F16)

    with inductors_kernels() as others:
        check(fn, randn(24, 32), weight(32, 32), randn(16, dtype=torch.float32))
    assert not others


JOINS = {
    "columns": lambda y, z: torch.cat([y * z, y.relu()], -1),
    "rows": lambda y, z: torch.cat([y, y + z, y], 0),
    "interleaved": lambda y, z: torch.stack([y * z, -y], -1),
    "heads": lambda y, z: torch.cat([(y * z).view(24, 5, 8), y.view(24, 5, 8)], -1),
}


@pytest.mark.parametrize("name", JOINS)
def test_a_concatenation_larger_than_the_product_is_stored_piece_by_piece(name):
    with inductors_kernels() as others:
        check(lambda x, w, z: JOINS[name](x @ w, z), randn(24, 48), weight(48, 40), randn(24, 40))
    assert not others


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
def test_the_copy_engine_stores_each_piece():
    def fn(x, w, z):
        return JOINS["columns"](x @ w, z)

    with languages() as seen:
        check(fn, randn(72, 64), weight(64, 40), randn(72, 40), gluon=True)
    assert seen == ["gluon"]


NEAR_JOINS = {
    "another tensor": lambda y, z: torch.cat([y * z, z], -1),
    "unequal pieces": lambda y, z: torch.cat([y * z, y[:, :8]], -1),
    "flipped piece": lambda y, z: torch.cat([y * z, y.flip(0)], -1),
    "more work": lambda y, z: torch.cat([y * z, y], -1) * torch.cat([z, -z], -1),
}


@pytest.mark.parametrize("name", NEAR_JOINS)
def test_what_is_not_a_join_of_like_pieces_is_left_to_inductor(name):
    with inductors_kernels() as others:
        check(lambda x, w, z: NEAR_JOINS[name](x @ w, z), randn(24, 48), weight(48, 40), randn(24, 40))
    assert others
