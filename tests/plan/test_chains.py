"""A product that reads another's result is one kernel with it."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from tests.support.harness import BF16, F32, assert_accurate, check, compiled, launches, meta, randn, weight
from tests.virtual_gpu import gpu


def two_layers(x, a, b):
    return (x @ a).relu() @ b


def sigmoid_attention(q, k, v):
    return (q @ k.mT).sigmoid() @ v


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (two_layers, [(2**18, 64), (64, 64), (64, 64)]),
        (two_layers, [(65536, 128), (128, 512), (512, 128)]),
        (sigmoid_attention, [(8, 16, 2048, 64)] * 3),
    ],
)
def test_by_default_a_chain_stores_only_its_result(fn, shapes):
    inputs = [meta(*shape) for shape in shapes]
    report = explain(fn, inputs)
    assert (len(report.kernels), report.totals.launches, report.kernels[0].spill_bytes) == (1, 1, 0)
    assert report.totals.peak_bytes == fn(*inputs).nbytes
    assert report.totals.predicted_us < report.inductors_totals.predicted_us


@pytest.mark.core
@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [(two_layers, [(9001, 64), (64, 200), (200, 40)]), (sigmoid_attention, [(2, 9, 515, 64)] * 3)],
)
def test_as_ptx(fn, shapes):
    run = gpu.run(lambda: (fn, [randn(*shape, std=0.3) for shape in shapes]), options={"claim": "all"})
    assert [launch.kind for launch in run.launches] == ["ours"]
    assert_accurate(run.result, run.eager, run.exact)


@pytest.mark.numerical
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a, b, c: F.gelu(torch.addmm(c, x, a)) @ b + 1,
        lambda x, a, b, c: b.mT @ (x @ a + c).sigmoid().mT,
        lambda x, a, b, c: (x @ a).tril() @ b,
        lambda x, a, b, c: (c.abs() + 0.5) / (x @ a).square().add(1) @ b,
    ],
    ids=["bias", "transposed", "masked", "not zero at zero"],
)
def test_what_lies_between(fn, dynamic):
    check(fn, randn(37, 24), weight(24, 70), weight(70, 19), randn(70), dynamic=dynamic)


@pytest.mark.numerical
@pytest.mark.parametrize(("depth", "dtype"), [(300, BF16), (20, F32)])
def test_depths_and_dtypes(depth, dtype):
    check(two_layers, randn(37, depth, dtype=dtype), weight(depth, 70, dtype), weight(70, 19, dtype))


@pytest.mark.numerical
def test_an_infinity_past_the_edge_does_not_spread():
    x, a, b = randn(37, 24).abs() + 1, weight(24, 70).abs(), weight(70, 19)
    check(lambda x, a, b: (x @ a).log() @ b, x, a, b)


@pytest.mark.numerical
@pytest.mark.parametrize("queries", [1, 3])
def test_heads_that_share_their_keys_load_only_their_own_rows(queries):
    def fn(q, k, v, bias, table, picks):
        return (q @ k.mT + bias + table[picks - 1]).sigmoid() @ v

    q, k, v = randn(2, 4, queries, 16), randn(2, 1, 40, 16), randn(2, 1, 40, 16)
    picks = torch.randint(1, 5, (2, 4, 1, 1), device=q.device)
    check(fn, q, k, v, randn(2, 4, 1, 40), randn(4), picks)


@pytest.mark.numerical
def test_a_bias_for_each_head_in_decoding():
    def fn(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    heads = randn(2, 4, 1, 16), randn(2, 2, 40, 16), randn(2, 2, 40, 16)
    check(fn, *heads, randn(2, 4, 1, 40), kinds=["attention"])


@pytest.mark.numerical
def test_an_inner_product_that_is_cast_overflows_as_in_eager():
    def fn(x, a, b):
        return (x @ a).nan_to_num() @ b

    inputs = randn(20, 16) * 0 + 100, randn(16, 20) * 0 + 100, randn(20, 16, std=0.001)
    with launches() as seen:
        torch.testing.assert_close(compiled(fn)(*inputs), fn(*inputs))
    assert len(seen) == 1


def test_a_product_of_integers_stays_apart():
    def fn(x, a, b):
        return torch._int_mm((x @ a > 0).to(torch.int8), b)

    inputs = meta(4096, 64), meta(64, 16), meta(16, 64, dtype=torch.int8)
    assert len(explain(fn, inputs, options={"claim": "all"}).kernels) == 2


def test_a_float32_inner_product_is_priced_as_one():
    inputs = meta(65536, 128, dtype=F32), meta(128, 512, dtype=F32), meta(512, 64)
    [kernel] = explain(lambda x, a, b: (x @ a).relu().half() @ b, inputs, options={"claim": "all"}).kernels
    assert kernel.predicted_us > 2 * 65536 * 128 * 512 / 67e6


def test_few_rows_are_not_worth_a_chains_partial_results():
    report = explain(two_layers, (meta(64, 256), meta(256, 1024), meta(1024, 256)))
    assert report.totals.peak_bytes <= report.inductors_totals.peak_bytes


def test_a_wide_result_stays_two_products():
    report = explain(two_layers, (meta(4096, 64), meta(64, 64), meta(64, 1024)), options={"claim": "all"})
    assert len(report.kernels) == 2
