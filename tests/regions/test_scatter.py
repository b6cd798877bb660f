"""Writes into a static cache."""

import pytest
import torch

from tests.support import stand_in
from tests.support.harness import DEVICE, compiled, launches, randn, weight

pytestmark = pytest.mark.numerical


def keys(x, w):
    return (x @ w).unflatten(-1, (2, 16)).transpose(1, 2)


def by_index(cache, x, w, at):
    cache[:, :, at] = keys(x, w)
    return cache.cumsum(2)


def by_index_copy(cache, x, w, at):
    cache.index_copy_(2, at[:1] + torch.arange(x.shape[1], device=x.device), keys(x, w) * 2)


def reading_the_old_cache(cache, x, w, at):
    before = cache.cumsum(2)
    cache[:, :, at] = keys(x, w)
    return before


def into_a_copy(cache, x, w, at):
    return cache.index_copy(2, at, keys(x, w))


def accumulating(cache, x, w, at):
    cache.index_add_(2, at, keys(x, w))


def arguments(*positions):
    at = torch.tensor(positions, device=DEVICE)
    return randn(2, 2, 12, 16), randn(2, len(positions), 24), weight(24, 32), at


def writes_in_place(fn, *positions):
    cache, *args = arguments(*positions)
    ours = cache.clone()
    with launches() as seen:
        got = compiled(fn)(ours, *args)
    torch.testing.assert_close((got, ours), (fn(cache, *args), cache), atol=2e-2, rtol=2e-3)
    [spec] = seen
    return any(tensor.in_place for tensor in spec.region.outputs)


@pytest.mark.parametrize(
    ("fn", "positions"),
    [pytest.param(by_index, [7], marks=pytest.mark.core), (by_index, [3, -1, 0]), (by_index_copy, [4, 0, 0])],
)
def test_the_matmul_writes_into_the_cache(fn, positions):
    assert writes_in_place(fn, *positions)


@pytest.mark.parametrize("fn", [reading_the_old_cache, into_a_copy, accumulating])
def test_what_needs_the_old_contents_is_left_alone(fn):
    assert not writes_in_place(fn, 5, 2)


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion on a GPU ends the process's use of it")
def test_a_position_past_the_end_is_an_error():
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(by_index)(*arguments(12))


def only_a_write():
    def fn(cache, x, w, at):
        cache[:, :, at] = keys(x, w)
        return cache

    return fn, tuple(tensor.cpu() for tensor in arguments(7))


@pytest.mark.core
def test_the_cuda_wrapper_neither_copies_nor_allocates_a_cache():
    run = stand_in.run(only_a_write, mode="reduce-overhead")
    assert ([launch.kind for launch in run.launches], run.allocations) == (["ours"], [])
    torch.testing.assert_close(run.result, run.eager, atol=2e-2, rtol=2e-3)
