"""Nests that are written by hand. The one walker builds them all."""

import math
from textwrap import dedent

import pytest
import torch
from sympy import Integer

from inductor_ext.codegen.strategies import RING
from inductor_ext.errors import Unsupported
from inductor_ext.region.combiners import relative_exp
from inductor_ext.region.dtypes import FLOAT16
from inductor_ext.region.index import Within, symbol
from inductor_ext.region.values import Subscript, map_expressions
from inductor_ext.transforms.nest import print_nest
from inductor_ext.transforms.online import in_fewest_passes
from inductor_ext.transforms.problems import describe_nested
from inductor_ext.transforms.splitting import Pieces, in_two_stages
from schedules import nested
from tests.support.by_hand import H100, Sketch, built, run
from tests.support.harness import DEVICE, assert_accurate, randn

MASKS = ("none", "causal", "window", "length")
WINDOW = 40


def attention(masking="none", heads=2, queries=70, keys=150, width=40, value_width=24):
    """softmax(q @ k.T) @ v, with the softmax carried through the loop over the keys."""
    q, k, v = (
        randn(heads, queries, width, std=0.5),
        randn(heads, keys, width),
        randn(heads, keys, value_width),
    )
    sketch = Sketch(m=queries, head=heads, j=keys, d=width, n=value_width)
    m, head, j, d, n = sketch.axes
    scores = sketch.dot(sketch.load(q, head, m, d), sketch.load(k, head, j, d), d, j)
    rows, columns = torch.arange(queries, device=DEVICE)[:, None], torch.arange(keys, device=DEVICE)
    mask, kept, subscripts = (), columns >= 0, ()
    if masking in ("causal", "window"):
        reach = WINDOW if masking == "window" else queries
        mask, kept = (Within(m - j, Integer(reach)),), (rows - columns >= 0) & (rows - columns < reach)
    if masking == "length":
        lengths, name = torch.tensor([3, 101], device=DEVICE), symbol("filled")
        subscripts = (
            sketch.add(Subscript(name, sketch.space.extents[j] + 1, (), (sketch.load(lengths, head),))),
        )
        mask, kept = (Within(j, name),), columns < lengths[:, None, None]

    peak, total = (
        sketch.reduce("online_softmax", scores, j, mask, field=i, subscripts=subscripts) for i in range(2)
    )
    weights = sketch.cast(relative_exp(sketch.apply, scores, peak), FLOAT16)
    mixed = sketch.dot(weights, sketch.load(v, head, j, n), j, n, mask, peak=peak, subscripts=subscripts)
    sketch.store(sketch.cast(sketch.apply("div", mixed, total), FLOAT16), m, n, batch=[head])

    def eager(q, k, v):
        return (q @ k.mT).masked_fill(~kept, -math.inf).softmax(-1) @ v

    return sketch, eager, (q, k, v)


@pytest.mark.numerical
@pytest.mark.parametrize(
    "masking", [pytest.param(x, marks=[pytest.mark.core] * (x == "causal")) for x in MASKS]
)
def test_two_products_with_a_carried_softmax(masking):
    sketch, eager, args = attention(masking)
    [got] = run(sketch.region(), sketch.arguments)
    assert_accurate(got, eager(*args), eager(*(x.double() for x in args)))


def test_the_softmax_and_both_products_are_one_pass_over_the_keys():
    assert print_nest(attention("window")[0].region()) == dedent("""\
        tile along m, n
          loop along j in [m - 39, m + 1) for %12, %3, %4
            loop along d for %2
          store out0""")


@pytest.mark.numerical
def test_its_keys_can_be_split():
    sketch, eager, args = attention("causal")
    stages = in_two_stages(sketch.region(), symbol("j"), Pieces(Integer(64), Integer(3)))
    [got] = run(stages.second, [*args, *run(stages.first, args)])
    assert_accurate(got, eager(*args), eager(*(x.double() for x in args)))


@pytest.mark.core
@pytest.mark.parametrize("masking", ["none", "causal", "length"])
def test_it_compiles_to_tensor_cores_for_sm_90(masking):
    kernel = built(
        attention(masking, heads=32, queries=4096, keys=4096, width=64, value_width=64)[0].region()
    )
    assert "wgmma.mma_async" in kernel.resources.assembly
    assert (kernel.resources.fault, kernel.resources.spill_bytes) == (None, 0)


def test_steps_outside_the_bounds_are_never_run():
    """A key beyond the last step that any row needs is not read, so its NaN does not spread."""
    sketch, eager, (q, k, v) = attention("length", keys=700)
    expected = eager(q, k, v)
    v[:, 512:] = math.nan
    [got] = run(sketch.region(), sketch.arguments, verify=False)
    torch.testing.assert_close(got, expected, atol=4e-3, rtol=0)


def test_the_inner_product_is_priced():
    regions = (attention(queries=4096, keys=4096, width=width)[0].region() for width in (32, 256, 1024))
    shallow, deep, deeper = (nested.plan(describe_nested(each, ()), H100, False)[1] for each in regions)
    assert 1.2 * shallow < deep < deeper / 2


def test_the_ring_names_what_it_cannot_take():
    assert "a loop within a loop" in RING.refusal(attention()[0].region(), False)


@pytest.mark.numerical
def test_a_product_of_a_product():
    a, b, c = randn(40, 24), randn(24, 100, std=0.2), randn(100, 56, std=0.1)
    sketch = Sketch(m=40, d=24, j=100, n=56)
    m, d, j, n = sketch.axes
    inner = sketch.cast(sketch.dot(sketch.load(a, m, d), sketch.load(b, d, j), d, j), FLOAT16)
    sketch.store(sketch.cast(sketch.dot(inner, sketch.load(c, j, n), j, n), FLOAT16), m, n)
    [got] = run(sketch.region(), sketch.arguments)
    assert_accurate(got, a @ b @ c, a.double() @ b.double() @ c.double())


def product():
    a, b = randn(70, 24), randn(24, 100, std=0.2)
    sketch = Sketch(m=70, k=24, n=100)
    m, k, n = sketch.axes
    return sketch, sketch.dot(sketch.load(a, m, k), sketch.load(b, k, n), k, n), a.float() @ b.float()


@pytest.mark.numerical
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("also_whole", [False, True])
def test_a_store_along_one_axis_of_a_product(dim, also_whole):
    sketch, value, expected = product()
    axes = sketch.axes[::2]
    sketch.store(sketch.reduce("max", value, axes[dim]), axes[1 - dim])
    if also_whole:
        sketch.store(value, *axes)
    got = run(sketch.region(), sketch.arguments)
    torch.testing.assert_close(got, [expected.amax(dim), expected][: 1 + also_whole])


def test_a_nest_that_cannot_be_walked_is_refused_by_name():
    sketch, value, _ = product()
    m, _, n = sketch.axes
    sketch.store(sketch.reduce("welford", value, m), n)
    with pytest.raises(Unsupported, match="runs down the rows"):
        built(sketch.region())


@pytest.mark.numerical
@pytest.mark.parametrize("names", ["row column", "column row", "piece part", "k n"])
def test_an_axis_means_nothing_by_its_name(names):
    x = randn(3, 5000, dtype=torch.float32)
    sketch = Sketch(a=3, b=5000)
    rows, columns = sketch.axes
    element = sketch.load(x, rows, columns)
    raised = sketch.apply("exp", sketch.apply("sub", element, sketch.reduce("max", element, columns)))
    sketch.store(sketch.apply("div", raised, sketch.reduce("sum", raised, columns)), rows, columns)
    renamed = dict(zip(sketch.axes, map(symbol, names.split()), strict=True))
    region = in_fewest_passes(
        map_expressions(sketch.region("reduction"), lambda expr: expr.xreplace(renamed))
    )

    stages = in_two_stages(region, renamed[columns], Pieces.covering(region.axes[1].extent, 3, 1024))
    [got] = run(stages.second, [x, *run(stages.first, [x])])
    torch.testing.assert_close(got, x.softmax(-1))
