"""From a graph to a region: what joins, where it lies, and the loops that come of it."""

import pytest
import torch

from inductor_ext.errors import Unsupported
from inductor_ext.fx.placement import M, N
from inductor_ext.plan.growth.chains import GrownChain, chains_into
from inductor_ext.plan.growth.heads import Head
from inductor_ext.plan.growth.neighbours import ONE_PASS, ROWS, around_reduction, producers_of
from inductor_ext.plan.growth.products import GrownProducts
from inductor_ext.plan.growth.tiles import ELEMENTWISE, TILE
from inductor_ext.plan.proposals.reductions import candidate_of
from inductor_ext.region.notation import spell
from inductor_ext.transforms.nest import nest_of, walk
from tests.plan.growth.graphs import Traced, names
from tests.support.harness import meta

X, W = meta(100, 64), meta(64, 256)


def around_product(fn, *args, reach=TILE):
    traced = Traced(fn, *args)
    return traced, GrownProducts([traced["mm"]], traced.fusion, reach)


def loops_of(region):
    """The innermost first."""
    return [str(loop.axis) for branch in nest_of(region) for loop in walk(branch.loops)]


def test_a_view_moves_the_index():
    traced, grown = around_product(lambda x, w: (x @ w).view(100, 4, 64).permute(1, 0, 2).relu(), X, W)
    index, mask = grown.placed[traced["relu"]]
    assert ([*map(spell, index)], mask) == (["n // 64", "m", "n % 64"], ())


def test_a_slice_becomes_a_mask():
    traced, grown = around_product(lambda x, w: (x @ w)[:, 16:48].relu(), X, W)
    index, [within] = grown.placed[traced["relu"]]
    assert (index, within.index, within.extent) == ((M, N - 16), N - 16, 32)


def test_columns_meet_only_within_a_tile():
    def gated(x, w):
        both = x @ w
        return both[:, :128] * both[:, 128:]

    traced, grown = around_product(gated, X, W, reach=ELEMENTWISE)
    assert traced["mul"] not in grown.members
    traced, grown = around_product(gated, X, W)
    region = grown.candidate().region
    assert (len(region.dots), region.extents[N], loops_of(region)) == (2, 128, ["k"])


def test_no_epilogue_reads_other_rows():
    _, grown = around_product(lambda x, w: (y := (x @ w).relu())[1:] + y[:-1], X, W)
    with pytest.raises(Unsupported, match="in another row"):
        grown.candidate()


def test_growth_stops_before_it_would_need_its_own_reader():
    def fn(x, w):
        y = x @ w
        return y + y.cumsum(0)

    traced, grown = around_product(fn, X, W)
    assert (names(grown.members), grown.before) == (["mm"], traced["cumsum"])


def test_a_private_side_input_is_computed_and_a_shared_one_loaded():
    def fn(x, w, private, shared):
        shared = shared.exp()
        return (x @ w) * private.tanh() + shared, shared

    traced, grown = around_product(fn, X, W, meta(256), meta(256))
    inputs = grown.candidate().inputs
    assert traced["exp"] in inputs and traced["tanh"] not in inputs


def softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def test_statistics_of_the_same_rows_share_a_region():
    traced = Traced(softmax, meta(100, 4000))
    grown = around_reduction(traced["amax"], traced.fusion, ROWS)
    assert names(grown.members) == ["amax", "sub", "exp", "sum", "div"]
    assert loops_of(candidate_of(grown, producers_of(grown)).region) == ["column"] * 3
    assert traced["sum"] not in around_reduction(traced["amax"], traced.fusion, ONE_PASS).members


def test_a_statistic_of_the_columns_stays_out():
    traced = Traced(lambda x: (x - x.amax(-1, keepdim=True)).sum(0), meta(100, 4000))
    assert traced["sum"] not in around_reduction(traced["amax"], traced.fusion, ROWS).members


def test_a_head_is_what_its_readers_shrink():
    def picked(x, w, labels):
        logits = x @ w
        return logits.amax(-1, keepdim=True) - logits.gather(-1, labels)

    traced = Traced(picked, X, meta(64, 5000), meta(100, 1, dtype=torch.int64))
    head = Head([traced["mm"]], traced.fusion)
    assert (names(head.wide), names(head.statistics), head.obstacles) == (["mm"], ["amax", "gather"], [])
    traced = Traced(lambda x, w: softmax(x @ w), X, meta(64, 5000))
    assert [node.op for node in Head([traced["mm"]], traced.fusion).obstacles] == ["output"]


def chain_of(fn, *args):
    traced = Traced(fn, *args)
    [chain] = chains_into(traced.all("mm")[-1], traced.fusion)
    return GrownChain(chain, traced.fusion)


@pytest.mark.parametrize("between", [torch.relu, softmax])
def test_a_product_of_a_product_is_an_inner_loop(between):
    region = chain_of(lambda x, a, b: between(x @ a) @ b, X, W, meta(256, 32)).candidate().region
    assert (loops_of(region), len(region.inputs), len(region.outputs)) == (["k", "j"], 3, 1)


@pytest.mark.parametrize(
    ("fn", "width", "reason"),
    [
        (lambda x, a, b: (x @ a).relu() @ b, 512, "wider than 256"),
        (lambda x, a, b: ((y := (x @ a).relu()) @ b, y), 32, "returned"),
        (lambda x, a, b: ((y := x @ a).relu() @ b, y.cumsum(0)), 32, "cumsum"),
        (lambda x, a, b: ((y := x @ a) - y.amax(0)) @ b, 32, "another axis"),
    ],
)
def test_where_a_chain_ends(fn, width, reason):
    with pytest.raises(Unsupported, match=reason):
        chain_of(fn, X, W, meta(256, width)).candidate()
