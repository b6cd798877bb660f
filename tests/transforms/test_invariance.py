"""`batch_invariant`: a row's bits, and the binary, do not depend on the other rows."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.errors import InvarianceWarning
from tests.support.harness import (
    BF16,
    F16,
    F32,
    check,
    compiled,
    keeps_round_trips,
    launches,
    meta,
    randn,
    weight,
)

ROWS = (1, 2, 9, 130, 1000)


def linear(x, w, v):
    return F.linear(x, w.t(), w[0])


def rms_norm(x, w, v):
    return F.rms_norm(x, x.shape[-1:], w[:, 0])


def layer_norm(x, w, v):
    return F.layer_norm(x, x.shape[-1:])


def gated_mlp(x, w, v):
    h = rms_norm(x, w, v)
    return x + (F.silu(h @ w) * (h @ v)) @ w.t()


PROGRAMS = [linear, rms_norm, layer_norm, gated_mlp]


@pytest.mark.parametrize("dynamic", [False, None])
@pytest.mark.parametrize("fn", PROGRAMS)
@pytest.mark.sampled
def test_a_row_has_the_same_bits_in_any_batch(fn, dynamic):
    x, w, v = randn(max(ROWS), 72, dtype=BF16), weight(72, 88, BF16), weight(72, 88, BF16)
    run = compiled(fn, dynamic, batch_invariant=True, claim="faster")
    with launches() as seen, warnings.catch_warnings(action="error", category=InvarianceWarning):
        first = [run(x[:rows].clone(), w, v)[0] for rows in ROWS]
        last = run(x[:130].flip(0), w, v)[-1]
    assert len(seen) == (len(ROWS) + 1) * (4 if fn is gated_mlp else 1)
    assert all(torch.equal(each, last) for each in first)


@pytest.mark.parametrize("invariant", [True, False], ids=["on", "the control, off"])
@pytest.mark.parametrize(
    ("fn", "depth", "many"),
    [(lambda x, w: x @ w, 2048, 2200), (lambda x, w: x.square().sum(-1), 70000, 270)],
    ids=["split K", "split row"],
)
@pytest.mark.sampled
def test_the_bits_follow_the_batch_only_without_the_option(fn, depth, many, invariant):
    """One row's sum is split over blocks, and that of many rows is not. Float32 shows the order."""
    x, w = randn(many, depth, dtype=F32), weight(depth, 16, F32)
    run = compiled(fn, dynamic=False, batch_invariant=invariant)
    with launches() as seen:
        alone = torch.stack([run(x[row : row + 1].clone(), w)[0] for row in range(4)])
        together = run(x, w)[:4]
    assert len(seen) >= 5
    assert torch.equal(alone, together) == invariant


@pytest.mark.parametrize("tokens", [slice(1, None), slice(-1, None)])
def test_a_bias_is_added_alike_whether_or_not_the_batch_is_contiguous(tokens):
    x, w = randn(2, 5, 64, dtype=BF16), weight(64, 96, BF16)
    bias = randn(96, dtype=BF16)
    run = compiled(lambda x: F.linear(x[:, tokens], w.t(), bias), dynamic=False, batch_invariant=True)
    with launches() as seen:
        assert torch.equal(run(x[:1].clone())[0], run(x)[0])
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("dtype", "narrow"),
    [(F32, torch.int32), pytest.param(F32, BF16, marks=keeps_round_trips), (F16, torch.int8)],
    ids=str,
)
def test_the_users_own_cast_before_a_bias_still_rounds(dtype, narrow):
    def fn(x, w, bias):
        return (x @ w).to(narrow).to(dtype) + bias

    args = torch.eye(32).to(randn(1, dtype=dtype)), randn(32, 24, dtype=dtype), randn(24, dtype=dtype)
    with launches() as seen:
        assert torch.equal(compiled(fn, batch_invariant=True)(*args), fn(*args))
    assert len(seen) == 1


@pytest.mark.parametrize("width", [4096, 1001])
@pytest.mark.parametrize("fn", PROGRAMS)
@pytest.mark.sampled
def test_one_binary_serves_every_row_count(fn, width):
    def binaries(rows):
        args = meta(rows, width), meta(width, 2048), meta(width, 2048)
        report = inductor_ext.explain(fn, args, options={"batch_invariant": True})
        assert not report.declined
        return tuple((kernel.name, kernel.source, kernel.assembly) for kernel in report.kernels)

    [only] = {binaries(rows) for rows in ROWS}
    assert len(only) == (4 if fn is gated_mlp else 1)


@pytest.mark.parametrize("columns", [33, 3000, 70001])
@pytest.mark.sampled
def test_a_sums_order_does_not_follow_the_layout(columns):
    x = randn(3, columns + 1, dtype=F32)[:, 1:]
    run = compiled(lambda x: (x.sum(-1), x.softmax(-1)), dynamic=False, batch_invariant=True)
    with launches() as seen:
        results = [run(each) for each in (x, x.contiguous(), x.t().contiguous().t(), x[:1].clone())]
    assert len(seen) >= len(results)
    assert all(torch.equal(a[0], b[0]) for result in results for a, b in zip(result, results[0], strict=True))


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("rows", [1, 37])
def test_results_are_accurate(rows, dtype):
    args = randn(rows, 72, dtype=dtype), weight(72, 88, dtype), weight(72, 88, dtype)
    check(gated_mlp, *args, kinds=["reduction", *["matmul"] * 3], batch_invariant=True)


def test_what_is_not_covered_is_named_each_time():
    def fn(x):
        return F.conv2d(x, x[:, :, :1, :1]).cumsum(-1).sum(-1)

    for _ in range(2):
        torch._dynamo.reset()
        with pytest.warns(InvarianceWarning, match="convolution.*cumsum"):
            compiled(fn, batch_invariant=True)(randn(1, 2, 16, 32))


def test_gluon_is_refused():
    with pytest.raises(ValueError, match="cannot be combined"):
        inductor_ext.explain(torch.mm, (meta(8, 8),) * 2, options={"batch_invariant": True, "gluon": True})
