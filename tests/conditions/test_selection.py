"""The top k of a product's rows, found without storing the product."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.region.values import Reduce
from tests.support.harness import BF16, DEVICE, F16, compiled, launches, meta
from tests.virtual_gpu import gpu


def integers(*shape):
    """Their products are exact in any order, and full of ties."""
    return torch.randint(-3, 4, shape).to(DEVICE, F16)


def assert_is_a_top(found, scores, k, largest=True):
    """Torch promises the values, and not which of several equal ones an index names."""
    values, indices = found
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(values, scores.topk(k, largest=largest).values, **exactly)
    torch.testing.assert_close(scores.gather(-1, indices), values, **exactly)
    assert indices.sort().values.diff().all(), "a column is named twice"


def reduces(spec):
    return any(isinstance(value, Reduce) for value in spec.region.values)


def check_top(scoring, *inputs, k=5, largest=True, dynamic=None, stores_scores=False):
    with launches() as seen:
        found = compiled(lambda *each: scoring(*each).topk(k, largest=largest), dynamic)(*inputs)
    scores = scoring(*inputs)
    assert_is_a_top(found, scores, k, largest)
    assert seen[0].region.is_matmul and reduces(seen[0]) != stores_scores


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.sampled
def test_by_default_a_search_stores_no_scores(dynamic):
    inputs = meta(256, 768, dtype=BF16), meta(10**6, 768, dtype=BF16)
    report = explain(lambda q, d: (q @ d.T).topk(10), inputs, dynamic=dynamic)
    assert report.totals.peak_bytes < 30 * 2**20
    assert report.totals.moved_bytes < 1.25 * inputs[1].nbytes


@pytest.mark.numerical
@pytest.mark.parametrize(("largest", "dynamic"), [(True, None), (False, True)])
def test_nan_infinities_and_rows_wholly_masked(largest, dynamic):
    bias = integers(9, 1003)
    bias[0], bias[1], bias[2, :-2], bias[3, ::7] = -torch.inf, torch.nan, -torch.inf, torch.nan
    bias[4], bias[4, 500:503], bias[5, -3:], bias[6, -3:] = torch.nan, torch.inf, 500, -500
    bias[7, 200:205] = 500 if largest else -500
    inputs = integers(9, 24), integers(1003, 24), bias
    check_top(lambda q, d, bias: q @ d.T + bias, *inputs, largest=largest, dynamic=dynamic)


@pytest.mark.numerical
def test_one_graph_serves_any_remainder():
    search = compiled(lambda q, d: (q @ d.T).topk(3), dynamic=True)
    for count in (1003, 1024, 1025):
        q, d = integers(9, 24), integers(count, 24)
        assert_is_a_top(search(q, d), q @ d.T, 3)


@pytest.mark.numerical
def test_a_layer_with_a_bias_a_scale_and_a_mask_from_indices():
    def scoring(x, w, bias, scale):
        columns = torch.arange(len(w), device=w.device)
        return (F.linear(x, w, bias).float() * scale).masked_fill(columns % 3 == 0, -torch.inf)

    check_top(scoring, integers(2, 5, 24), integers(700, 24), integers(700), integers(1)[0] * 0 - 2)


@pytest.mark.numerical
def test_a_batch():
    check_top(torch.bmm, integers(3, 5, 24), integers(3, 24, 640))


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("scoring", "k"),
    [(lambda q, d: (q @ d.T).flip(-1), 5), (lambda q, d: (q @ d.T).T, 5), (lambda q, d: q @ d.T, 300)],
    ids=["columns moved", "along the rows", "most of a row"],
)
def test_what_needs_the_scores(scoring, k):
    check_top(scoring, integers(9, 24), integers(400, 24), k=k, stores_scores=True)


@pytest.mark.numerical
def test_the_gradient_goes_to_the_chosen_columns():
    def loss(q, d):
        return (q @ d.T).topk(3).values.sum()

    q, d = torch.randn(9, 24, device=DEVICE), torch.randn(700, 24, device=DEVICE)
    inputs = q.requires_grad_(), d.requires_grad_()
    with launches() as seen:
        ours = torch.autograd.grad(compiled(loss)(*inputs), inputs)
    torch.testing.assert_close(ours, torch.autograd.grad(loss(*inputs), inputs))
    assert reduces(seen[0])


def _nearest():
    q, d = integers(130, 64), integers(9001, 64)
    return lambda q, d: (q @ d.T).topk(10, largest=False).values, [q, d]


@pytest.mark.core
@pytest.mark.virtual_gpu
def test_as_ptx():
    run = gpu.run(_nearest, options={"claim": "all"})
    assert run.launches[0].kind == "ours"
    assert torch.equal(run.result, run.eager)


@pytest.mark.slow
def test_the_example(capsys):
    with launches() as seen:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/retrieve.py"), run_name="__main__")
    assert reduces(seen[0])
    assert "Found the source of 100% of the queries" in capsys.readouterr().out


@pytest.mark.numerical
@pytest.mark.parametrize(
    "search",
    [
        lambda s: s.masked_fill(s >= 1, -torch.inf).topk(1),
        lambda s: (2 - 2 * s).sqrt().topk(1, largest=False),
    ],
    ids=["a comparison", "the edge of a domain"],
)
def test_a_score_that_jumps_at_a_rounding_loses_no_runner_up(search):
    d = F.normalize(torch.randn(400, 16, device=DEVICE))
    with launches() as seen:
        found = compiled(lambda q, d: search(q @ d.T))(d[:24].clone(), d).indices
    exact = d[:24].double() @ d.double().T
    assert (exact.gather(1, found)[:, 0] >= exact.topk(2).values[:, -1] - 1e-5).all()
    assert not reduces(seen[0])


@pytest.mark.numerical
def test_nearest_by_a_distance_that_is_clamped_at_zero():
    def distances(q, d):
        return ((q @ d.T).float() / 4).clamp_min(0).sqrt()

    q, d = integers(9, 24).abs(), integers(400, 24).abs()
    with launches() as seen:
        found = compiled(lambda q, d: distances(q, d).topk(3, largest=False))(q, d)
    torch.testing.assert_close(found.values, distances(q, d).topk(3, largest=False).values)
    assert reduces(seen[0])


@pytest.mark.numerical
@pytest.mark.parametrize("largest", [True, False])
def test_a_short_row_by_itself(largest):
    scores = integers(9, 60)
    scores[0], scores[1], scores[2, :-2], scores[3, ::7] = -torch.inf, torch.nan, -torch.inf, torch.nan
    scores[4], scores[4, 50:53], scores[5], scores[5, 7] = torch.nan, torch.inf, torch.inf, torch.nan
    with launches() as seen:
        found = compiled(lambda x: (x * 2).topk(6, largest=largest))(scores)
    assert_is_a_top(found, scores * 2, 6, largest)
    assert [spec.region.kind for spec in seen] == ["reduction"]


@pytest.mark.virtual_gpu
def test_a_router_selects_in_its_products_epilogue():
    def route(x, weight):
        scores, experts = (x @ weight.T + 1).topk(4)
        return scores, experts, scores.float() / 2

    x, weight = integers(70, 24), integers(60, 24)
    with gpu.recording() as recorded:
        *found, shares = torch.compile(route, backend="inductor_ext", options={"claim": "all"})(x, weight)
    assert_is_a_top(found, x @ weight.T + 1, 4)
    torch.testing.assert_close(shares, route(x, weight)[2])
    assert recorded.launches[0].spec.region.is_matmul and reduces(recorded.launches[0].spec)


@pytest.mark.numerical
def test_a_table_that_is_written_between_the_product_and_its_top():
    def fn(q, d):
        scores = q @ d.T
        d.neg_()
        return scores.topk(5)

    q, d = integers(9, 24), integers(1003, 24)
    scores = q @ d.T
    with launches() as seen:
        assert_is_a_top(compiled(fn)(q, d), scores, 5)
    assert seen[0].region.is_matmul
