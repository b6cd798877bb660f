"""Products that are never stored: longer chains, gates, all pairs of points, and reductions of groups."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.plan.graph import joins, regrouping
from inductor_ext.plan.proposals import runs
from inductor_ext.region.values import Reduce
from tests.support.harness import (
    BF16,
    DEVICE,
    F32,
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    meta,
    randn,
    weight,
)


def causal_silu(q, k, v):
    return (F.silu(q @ k.mT).tril() / k.shape[-2]) @ v


def layers(x, *weights):
    for each in weights[:-1]:
        x = (x @ each).sigmoid()
    return x @ weights[-1]


def gated(x, gate, up, down):
    return (F.silu(x @ gate) * (x @ up)) @ down


def gaussian(x, y, v):
    return torch.exp(-(x[:, None] - y).square().sum(-1)) @ v


def nearest(x, centres):
    return torch.cdist(x, centres).argmin(1)


def best_matches(q, d):
    return torch.einsum("qd,nld->nql", q, d).amax(-1).sum(-1)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    ("fn", "shapes", "dtype", "most_megabytes"),
    [
        (causal_silu, [(64, 2048, 64)] * 3, BF16, 16),
        (best_matches, [(32, 128), (10_000, 300, 128)], BF16, 5),
        (nearest, [(65536, 128), (4096, 128)], F32, 40),
        (layers, [(2**20, 64), (64, 64), (64, 64), (64, 16)], BF16, 32),
        (gaussian, [(32768, 3)] * 3, F32, 1),
    ],
)
@pytest.mark.sampled
def test_by_default_the_product_is_not_stored(fn, shapes, dtype, most_megabytes, dynamic):
    report = explain(fn, [meta(*shape, dtype=dtype) for shape in shapes], dynamic=dynamic)
    assert report.totals.peak_bytes <= most_megabytes * 2**20
    assert report.totals.predicted_us <= 1.1 * report.inductors_totals.predicted_us
    assert not any(kernel.spill_bytes for kernel in report.kernels)


def test_by_default_a_gated_chain_stores_only_its_result():
    fn, inputs = gated, [meta(*shape, dtype=BF16) for shape in [(2**18, 64), (64, 256), (64, 256), (256, 64)]]
    report = explain(fn, inputs)
    assert (report.totals.launches, report.kernels[0].spill_bytes) == (1, 0)
    assert report.totals.peak_bytes == fn(*inputs).nbytes


@pytest.mark.numerical
@pytest.mark.parametrize("widths", [(24, 40, 70, 19), (300, 17, 33, 50, 8), (16, 64, 64, 16)])
def test_layers_whose_activation_is_not_zero_past_an_edge(widths):
    check(layers, randn(37, widths[0]), *map(weight, widths, widths[1:]))


@pytest.mark.numerical
def test_layers_with_biases_and_a_residual():
    def fn(x, a, b, c, bias):
        return x + F.gelu(torch.addmm(bias, x, a).relu() @ b) @ c

    check(fn, randn(37, 24), weight(24, 40), weight(40, 70), weight(70, 24), randn(40))


@pytest.mark.numerical
def test_a_hidden_layer_that_is_read_again_is_stored():
    def fn(x, a, b, c):
        hidden = (x @ a).relu()
        return hidden + (hidden @ b).relu() @ c

    check(fn, randn(37, 24), weight(24, 40), weight(40, 70), weight(70, 40), kinds=["matmul"] * 2)


@pytest.mark.numerical
def test_layers_of_dynamic_widths_that_grow_from_call_to_call():
    fn = compiled(layers, dynamic=True)
    for widths, count in [((24, 40, 70, 19), 1), ((100, 130, 20, 33), 1), ((24, 300, 70, 19), 2)]:
        inputs = randn(37, widths[0]), *map(weight, widths, widths[1:])
        with launches() as seen:
            assert_accurate(fn(*inputs), layers(*inputs), in_float64(layers, inputs))
        assert len(seen) == count


@pytest.mark.numerical
@pytest.mark.parametrize(("depth", "dynamic"), [(24, False), (24, True), (300, False)])
def test_a_gate(depth, dynamic):
    check(gated, randn(37, depth), weight(depth, 70), weight(depth, 70), weight(70, 19), dynamic=dynamic)


@pytest.mark.numerical
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "weights",
    [
        lambda s: F.silu(s).tril() / s.shape[-1],
        lambda s: s.tril(-40).triu(-90) * 0.5,
        lambda s: s.tril() + 1,
        lambda s: s.tril().exp(),
        lambda s: s.tril(-1000),
    ],
    ids=["causal", "rows wholly masked", "a sum is not zero", "exp is not zero", "all masked"],
)
def test_a_mask_that_selects_zero(weights, dynamic):
    inputs = (randn(2, 150, 16, std=0.4) for _ in range(3))
    check(lambda q, k, v: weights(q @ k.mT) @ v, *inputs, dynamic=dynamic)


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [
        (gaussian, True),
        (lambda x, y, v: (x[:, None] - y).abs().sum(-1, keepdim=True).add(1).rsqrt()[..., 0] @ v, False),
        (
            lambda x, y, v: torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist").neg().exp() @ v,
            False,
        ),
    ],
    ids=["gaussian", "manhattan", "cdist"],
)
def test_all_pairs_far_from_the_origin(fn, dynamic):
    x, y = randn(37, 3, dtype=F32) + 1000, randn(70, 3, dtype=F32) + 1000
    x[5, 1] = torch.nan
    check(fn, x, y, randn(70, 2, dtype=F32), dynamic=dynamic)


@pytest.mark.numerical
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        best_matches,
        lambda q, d: (d @ q.T).amax(1),
        lambda q, d: (q @ d.flatten(0, 1).T).view(-1, *d.shape[:2]).argmax(-1),
    ],
    ids=["summed", "groups of rows", "groups of columns"],
)
def test_groups_of_any_length(fn, dynamic):
    q, d = (torch.randint(-3, 4, shape).to(randn(1)) for shape in [(20, 24), (7, 300, 24)])
    with mock.patch(f"{regrouping.__name__}.size_bytes", return_value=2**40), launches() as seen:
        assert torch.equal(compiled(fn, dynamic)(q, d), fn(q, d))
    assert seen[0].region.is_matmul and any(isinstance(x, Reduce) for x in seen[0].region.values)


@pytest.mark.numerical
def test_a_softmax_of_few_keys_is_no_sum_over_coordinates():
    inputs = randn(2, 20, 16), randn(2, 8, 16), randn(2, 8, 16)
    check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *inputs, kinds=["attention"])


@pytest.mark.numerical
def test_a_mask_of_rows_that_the_result_reads_too():
    def fn(q, k, v, length):
        is_live = torch.arange(len(q), device=q.device)[:, None] < length
        return torch.where(is_live, q @ k.T, 0) @ v + torch.where(is_live, 1, 2)

    check(fn, randn(70, 16), randn(90, 16), randn(90, 16), torch.tensor(33, device=DEVICE))


@pytest.mark.numerical
def test_one_column_of_a_hidden_layer_that_is_read_again():
    def fn(x, a, b):
        hidden = (x @ a).relu()
        return hidden @ b + hidden[:, :1]

    check(fn, randn(40, 32), weight(32, 24), weight(24, 19), kinds=["matmul"] * 2)


@pytest.mark.numerical
def test_a_transposed_middle_layer_needs_every_row_of_the_first():
    def fn(x, a, b, c):
        return ((x @ a).relu() @ b).relu().T @ c

    check(fn, randn(32, 32), *(weight(32, 32) for _ in range(3)), kinds=["matmul"] * 2)


@pytest.mark.numerical
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled
def test_distances_that_the_library_computes_in_runs_of_rows(dynamic, monkeypatch):
    """Small integers make every distance exact, and many of them equal."""

    def fn(x, centres):
        return tuple(torch.cdist(x, centres).min(1))

    for module in (joins, runs):
        monkeypatch.setattr(module, "size_bytes", lambda node: 3 * 50 * 2**20)
    monkeypatch.setattr("inductor_ext.plan.proposals.heads._GROUPS", ())
    x, centres = (torch.randint(-3, 4, shape).to(DEVICE, F32) for shape in [(71, 20), (300, 20)])
    x[40, 3] = torch.nan
    with launches() as seen:
        got = compiled(fn, dynamic)(x, centres)
    torch.testing.assert_close(got, fn(x, centres), equal_nan=True)
    assert sum(spec.region.outputs[0].in_place for spec in seen) == 4


@pytest.mark.numerical
def test_one_fixed_column_of_a_head_is_no_statistic_of_its_rows():
    def fn(x, w):
        return (z := x @ w)[:, 5] * 2, z.log_softmax(-1)[:, 0] * 2

    inputs = randn(71, 32, dtype=F32), weight(32, 300, F32)
    with launches() as seen:
        assert_accurate(compiled(fn)(*inputs), fn(*inputs), in_float64(fn, inputs))
    assert seen[0].region.is_matmul
