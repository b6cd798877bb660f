"""Writes into a static cache."""

import pytest
import torch

from tests.support.harness import DEVICE, compiled, launches, randn, weight
from tests.virtual_gpu import gpu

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

    return fn, arguments(7)


@pytest.mark.core
@pytest.mark.virtual_gpu
def test_the_cuda_wrapper_neither_copies_nor_allocates_a_cache():
    run = gpu.run(only_a_write, mode="reduce-overhead")
    kinds = [launch.kind for launch in run.launches if launch.name != "fill_"]  # torch 2.11 seeds a capture.
    assert (kinds, run.allocations) == (["ours"], [])
    torch.testing.assert_close(run.result, run.eager, atol=2e-2, rtol=2e-3)


@pytest.mark.core
@pytest.mark.parametrize("options", [{"claim": "faster"}, {"verify": True}])
def test_an_input_may_come_to_overlap_the_destination(options):
    def fn(cache, at, x, w):
        cache.index_copy_(0, at, (x @ w).tanh())

    ours, w, at = compiled(fn, **options), weight(256, 256), torch.tensor([0, 1], device=DEVICE)
    for overlapping in (False, True):
        expected, x = randn(8, 256), randn(2, 256)
        got = expected.clone()
        with launches() as seen:
            ours(got, at, got[:2] if overlapping else x, w)
        fn(expected, at, expected[:2] if overlapping else x, w)
        assert seen[0].region.outputs[0].in_place
        torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "later", [lambda y, x, w: (x @ w.t()).relu(), lambda y, x, w: y + x @ w.t()], ids=["sibling", "partner"]
)
def test_a_later_product_does_not_move_ahead_of_the_write(later):
    def fn(cache, at, x, w):
        cache.index_copy_(0, at, y := (x @ w).tanh())
        return later(y, x, w)

    ours, w, at = compiled(fn), weight(256, 256), torch.tensor([1, 0], device=DEVICE)
    ours(randn(8, 256), at, randn(2, 256), w)
    expected = randn(8, 256)
    got = expected.clone()
    with launches() as seen:
        result = ours(got, at, got[:2], w)
    assert seen
    torch.testing.assert_close(result, fn(expected, at, expected[:2], w), atol=4e-3, rtol=4e-3)


def test_products_that_come_before_both_writes_share_a_launch():
    def fn(keys, values, at, x, w):
        k, v = x @ w, x @ w.t()
        keys.index_copy_(0, at, k), values.index_copy_(0, at, v)

    ours, w, at = compiled(fn), weight(256, 256), torch.tensor([1, 0], device=DEVICE)
    ours(randn(8, 256), randn(8, 256), at, randn(2, 256), w)
    expected = randn(8, 256), randn(8, 256)
    got = [each.clone() for each in expected]
    with launches() as seen:
        ours(*got, at, got[0][:2], w)
    fn(*expected, at, expected[0][:2], w)
    assert len(seen) == 1
    torch.testing.assert_close(got, expected, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    "read",
    [lambda y, x, w: y @ w + x, lambda y, x, w: (y.float() * x).sum(-1), lambda y, x, w: y.t() @ x],
    ids=["residual", "sum", "operand"],
)
@pytest.mark.parametrize("beside", [False, True], ids=["its own product", "a sibling's"])
def test_a_reader_of_the_product_does_not_move_past_the_write(read, beside):
    def fn(cache, at, x, w):
        y = x @ w
        result = read(y, x, w)
        cache.index_copy_(0, at, x @ w.t() if beside else y)
        return result

    ours, w, at = compiled(fn), weight(256, 256), torch.tensor([0, 1], device=DEVICE)
    ours(randn(8, 256), at, randn(2, 256), w)
    expected = randn(8, 256)
    got = expected.clone()
    with launches() as seen:
        result = ours(got, at, got[:2], w)
    assert seen
    torch.testing.assert_close(result, fn(expected, at, expected[:2], w), atol=2e-2, rtol=2e-3)


def test_a_read_before_the_write_sees_the_old_contents_and_the_later_write_wins():
    def fn(first, second, other, at, x, u, v):
        keys, values = x @ u, x @ v
        before = other.cumsum(1)
        first.index_copy_(0, at, keys)
        second.index_copy_(0, at, values)
        return before

    ours, rest = (
        compiled(fn),
        (torch.tensor([0, 1], device=DEVICE), randn(2, 32), weight(32, 64), weight(32, 64)),
    )
    ours(randn(8, 64), randn(8, 64), randn(8, 64), *rest)
    expected = randn(9, 64)
    got = expected.clone()
    with launches() as seen:
        before = ours(got[1:], got[:8], got[:8], *rest)
    assert sum(tensor.in_place for spec in seen for tensor in spec.region.outputs) == 2
    eager = fn(expected[1:], expected[:8], expected[:8], *rest)
    torch.testing.assert_close((before, got), (eager, expected), atol=2e-2, rtol=2e-3)
