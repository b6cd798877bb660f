"""Attention in its many spellings. Each has to become attention kernels alone, and to match eager."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.codegen.strategies import KEYS, STRATEGIES
from inductor_ext.transforms.nest import nest_of
from schedules import Tile
from schedules.nested import NestedSchedule
from schedules.target import target_named
from tests.support.forms import TARGETS_WITHOUT_FORM_TESTS
from tests.support.harness import (
    BF16,
    DEVICE,
    F16,
    F32,
    OPTIONS,
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    meta,
    randn,
)

pytestmark = pytest.mark.numerical
sdpa = F.scaled_dot_product_attention
ONE, TWO = ["attention"], ["attention"] * 2


def qkv(queries=40, keys=70, width=32, value_width=None, heads=2, kv_heads=None, batch=1, dtype=F16):
    shapes = (
        (heads, queries, width),
        (kv_heads or heads, keys, width),
        (kv_heads or heads, keys, value_width or width),
    )
    return tuple(randn(batch, *shape, dtype=dtype) for shape in shapes)


def distances(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def repeated(x, times):
    batch, heads, *rest = x.shape
    return x[:, :, None].expand(batch, heads, times, *rest).reshape(batch, heads * times, *rest)


def causal_by_hand(q, k, v):
    ones = torch.ones(q.shape[-2], k.shape[-2], device=q.device)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(ones.tril() == 0, -math.inf).softmax(-1) @ v


def capped(q, k, v):
    scores = torch.tanh(q @ k.mT * 0.2 / 5) * 5
    return (
        (scores.softmax(-1, dtype=torch.promote_types(q.dtype, F32)).to(q.dtype) @ v)
        .transpose(1, 2)
        .contiguous()
    )


def window(q, k, v):
    return sdpa(q, k, v, (distances(q, k) >= 0) & (distances(q, k) < 9))


def alibi(q, k, v):
    slopes = 2.0 ** -torch.arange(1, q.shape[1] + 1, device=q.device)
    bias = (-slopes[:, None, None] * distances(q, k).abs()).to(q.dtype)
    return ((q * 0.125) @ k.mT + bias).softmax(-1) @ v


def by_einsum(q, k, v):
    weights = torch.einsum("bhkd,bhqd->bhqk", k, q).mul(0.2).softmax(-1)
    return torch.einsum("bhkd,bhqk->bqhd", v, weights).flatten(2)


def normalised_last(q, k, v):
    scores = q @ k.mT * 0.2
    raised = (scores - scores.amax(-1, keepdim=True)).exp()
    return raised @ v / raised.sum(-1, keepdim=True)


def stabilised(q, k, v):
    scores = q @ k.mT * 0.2
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def by_baddbmm(q, k, v):
    return torch.baddbmm(distances(q, k).to(q.dtype) / 64, q[0], k[0].mT, alpha=0.2).softmax(-1).bmm(v[0])


SPELLINGS = {
    "plain": sdpa,
    "causal": lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.3),
    "three dimensions": lambda q, k, v: sdpa(q[0], k[0], v[0], is_causal=True),
    "one head": lambda q, k, v: (q[0, 0] @ k[0, 0].T * 0.2).softmax(-1) @ v[0, 0],
    "sliced scores": lambda q, k, v: (q @ k.mT * 0.2)[:, :, -5:, 3:].softmax(-1) @ v[:, :, 3:],
    "a batch of biases": lambda q, k, v: (q @ k.mT * 0.2 + k[0, :, None, None, :, 0]).softmax(-1) @ v,
    "gated": lambda q, k, v: sdpa(q, k, v) * q.sigmoid(),
    **{
        fn.__name__: fn
        for fn in (causal_by_hand, capped, window, alibi, by_einsum, normalised_last, by_baddbmm, stabilised)
    },
}


@pytest.mark.parametrize(("name", "dtype"), [(name, (F16, BF16)[i % 2]) for i, name in enumerate(SPELLINGS)])
def test_spellings(name, dtype):
    check(SPELLINGS[name], *qkv(dtype=dtype), kinds=ONE, verify=True)


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 90, "keys": 33},
        {"width": 20, "value_width": 72},
        {"width": 256, "heads": 1, "queries": 17},
        {"queries": 1, "keys": 1},
        {"width": 1},
        {"dtype": F32, "batch": 2},
    ],
    ids=str,
)
def test_sizes(sizes):
    check(SPELLINGS["causal"], *qkv(**sizes), kinds=ONE)


@pytest.mark.parametrize("form", ["flag", "repeated", "broadcast"])
def test_query_heads_that_share_a_key_head_share_a_tile(form):
    forms = {
        "flag": lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True),
        "repeated": lambda q, k, v: causal_by_hand(q, repeated(k, 3), v.repeat_interleave(3, 1)),
        "broadcast": causal_by_hand,
    }
    kv_heads = 1 if form == "broadcast" else 2
    [spec] = check(forms[form], *qkv(heads=3 * kv_heads, kv_heads=kv_heads, batch=2), kinds=ONE)
    assert spec.region.extents[spec.region.rows] == 3 * 40
    assert nest_of(spec.region)[0].loops[0].ends


def test_a_row_with_no_key_is_zero_or_nan_as_in_torch():
    def both(q, k, v, kept):
        return sdpa(q, k, v, kept), (q @ k.mT).masked_fill(~kept, -math.inf).softmax(-1) @ v

    kept = torch.rand(40, 70, device=DEVICE) < 0.5
    kept[3] = False
    check(both, *qkv(), kept, kinds=TWO)


def test_a_plain_softmax_stays_nan_where_inductor_would_make_it_a_fused_op():
    def fn(q, k, v, bias):
        return (q @ k.transpose(-2, -1) / 4.0 + bias).softmax(dim=-1) @ v

    bias = randn(1, 1, 40, 70)
    bias[..., 3, :] = -math.inf
    check(fn, *qkv(), bias, kinds=ONE)


@pytest.mark.core
@pytest.mark.parametrize(("fill", "claim"), [(-2.0, "all"), (-65504.0, "faster")])
def test_a_finite_fill_keeps_its_value(fill, claim):
    def fn(q, k, v, mask):
        q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
        scores = (q @ k.transpose(-2, -1)).div(4.0)
        return scores.masked_fill((mask == 0).view(2, 1, 1, 24).expand_as(scores), fill).softmax(dim=-1) @ v

    mask = torch.ones(2, 24, device=DEVICE)
    mask[0, 5:] = mask[1] = 0
    check(fn, randn(2, 20, 2, 16), randn(2, 24, 2, 16), randn(2, 24, 2, 16), mask, kinds=ONE, claim=claim)


def test_any_permutation_is_followed():
    def fn(*args):
        q, k, v = (x.permute(2, 0, 1, 3) for x in args)
        return (q @ k.transpose(-2, -1)).div(4.0).softmax(-1) @ v

    check(fn, *(randn(4, 4, 4, 16) for _ in "qkv"), kinds=ONE)


def test_a_scale_that_is_known_only_at_run_time():
    check(lambda q, k, v, t: (q @ k.mT * t).softmax(-1) @ v, *qkv(), randn(2, 1, 1, std=0.2), kinds=ONE)
    check(textbook, *qkv(), kinds=ONE, dynamic=True)


def textbook(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).softmax(dim=-1) @ v


@pytest.mark.core
@pytest.mark.parametrize(("tokens", "kinds"), [(64, ONE), (4096, [])])
def test_written_out_attention_is_set_beside_the_fused_op_that_inductor_makes_of_it(tokens, kinds):
    report = explain(textbook, [meta(1, 32, tokens, 128) for _ in "qkv"])
    assert [kernel.kind for kernel in report.kernels] == kinds
    assert report.totals.launches == report.inductors_totals.launches == 1


def decoding(q, k, v, filled):
    kept = torch.arange(k.shape[2], device=q.device) < filled[:, None, None, None]
    return sdpa(q, repeated(k, 4), repeated(v, 4), kept).transpose(1, 2).flatten(2)


@pytest.mark.core
def test_decoding_splits_the_keys_and_reads_only_the_filled_ones():
    q, k, v = qkv(1, 1500, heads=4, kv_heads=1, batch=2, dtype=BF16)
    fn = compiled(decoding, verify=True)
    for lengths in ([1, 700], [0, 10**12], [-5, 1499]):
        filled = torch.tensor(lengths, device=DEVICE)
        unused = (torch.arange(1500, device=DEVICE) >= filled[:, None])[:, None, :, None]
        with launches() as seen:
            got = fn(q, k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan), filled)
        assert [spec.region.kind for spec in seen] == TWO
        assert_accurate(got, decoding(q, k, v, filled), in_float64(decoding, (q, k, v, filled)))


def test_a_window_that_starts_at_a_loaded_position():
    def fn(q, k, v, position):
        gap = distances(q, k) + position
        return sdpa(q, k, v, ~((gap < 0) | (gap > 50)))

    for position in (0, 130):
        [spec] = check(fn, *qkv(20, 160), torch.tensor(position, device=DEVICE), kinds=ONE)
        assert len(nest_of(spec.region)[0].loops[0].ends) == 2


@pytest.mark.parametrize("dynamic", [True, None])
def test_dynamic_counts(dynamic):
    for queries, keys in ((20, 30), (70, 45), (3, 100)):
        check(SPELLINGS["causal"], *qkv(queries, keys), kinds=ONE, dynamic=dynamic)


def returned(q, k, v):
    weights = (q @ k.mT * 0.2).softmax(-1)
    return weights @ v, weights


@pytest.mark.parametrize(
    "fn",
    [
        returned,
        lambda q, k, v: (q @ k.mT * 0.2).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT * 0.2).softmax(-1).square() @ v,
        lambda q, k, v: (q @ k.mT * 0.2).softmax(-1).mT @ v,
        lambda q, k, v: (q @ k.mT * 0.2).log_softmax(-1) @ v,
    ],
    ids=["returned", "along the queries", "squared", "transposed", "logarithm"],
)
def test_near_misses_stay_right(fn):
    args = qkv(32, 32)
    with launches() as seen:
        got = compiled(fn)(*args)
    assert {spec.region.kind for spec in seen} - {"reduction"} == {"matmul"}
    assert_accurate(got, fn(*args), in_float64(fn, args))


def test_keys_and_values_that_differ_in_number_are_declined():
    report = explain(F.scaled_dot_product_attention, [meta(1, 2, rows, 32) for rows in (16, 16, 24)])
    assert [each.reason for each in report.declined] == ["its keys and values differ in number"]


def test_a_gradient_and_dropout_are_declined_with_that_reason():
    def reasons(fn, *args):
        report = explain(fn, args, options=OPTIONS)
        return str([x.reason for x in report.declined] + [x.not_fused for x in report.kernels])

    assert "needs a gradient" in reasons(sdpa, *(x.requires_grad_() for x in qkv()))
    assert "has dropout" in reasons(lambda q, k, v: sdpa(q, k, v, dropout_p=0.1), *qkv())


def test_skip_leaves_it_to_torch():
    [spec] = check(sdpa, *qkv(), kinds=ONE)
    check(sdpa, *qkv(), kinds=[], skip=spec.name)


def test_a_row_has_the_same_bits_in_any_batch():
    fn, (q, k, v) = compiled(SPELLINGS["causal"], False, batch_invariant=True), qkv(80, 80, batch=2)
    with launches() as seen:
        whole, short = fn(q, k, v), fn(q[1:, :, :9], k[1:, :, :9], v[1:, :, :9])
    assert [spec.region.kind for spec in seen] == TWO
    assert torch.equal(whole[1:, :, :9], short)


@pytest.mark.parametrize(("name", "taken"), [("causal", False), ("window", True), ("capped", True)])
def test_long_plain_prefill_stays_with_torch(name, taken):
    report = explain(SPELLINGS[name], [meta(1, 32, 4096, 128)] * 3)
    assert [kernel.kind for kernel in report.kernels] == ONE * taken


_FITTED = [("h100", "capped", 256)]
_FITTED += [
    (target, ("causal", "decoding")[i % 2], 128) for i, target in enumerate(TARGETS_WITHOUT_FORM_TESTS)
]


@pytest.mark.parametrize(
    ("target", "name", "width"),
    [pytest.param(*x, marks=[pytest.mark.core] * (x[0] == "h100")) for x in _FITTED],
)
def test_the_binaries_fit(target, name, width):
    args = [meta(1, 32, 2048, width, dtype=BF16)] * 3
    if name == "decoding":
        cache = meta(1, 8, 4096, width, dtype=BF16)
        args = [meta(1, 32, 1, width, dtype=BF16), cache, cache, meta(1, dtype=torch.int64)]
    kernels = explain(SPELLINGS.get(name, decoding), args, target=target, options={"claim": "all"}).kernels
    assert [(x.kind, x.spill_bytes) for x in kernels] == [("attention", 0)] * (1 + (name == "decoding"))
    assert kernels[0].shared_bytes <= target_named(target).chip.shared_bytes_per_block
    assert any(instruction in kernels[0].assembly for instruction in ("mma", "mfma"))


@pytest.mark.parametrize("name", ["causal", "window"])
def test_the_steps_inside_a_mask_have_a_loop_without_it(name, uncached, monkeypatch):
    def tall(problem, target):
        return [NestedSchedule(Tile(64, 32, 16, 2, 4), "wgmma", 32, unmasked_interior=True)]

    def wide_window(q, k, v):
        return sdpa(q, k, v, (distances(q, k) >= -3) & (distances(q, k) < 100))

    changed = [replace(each, candidates=tall) if each is KEYS else each for each in STRATEGIES]
    monkeypatch.setattr("inductor_ext.codegen.strategies.STRATEGIES", changed)
    fn, args = wide_window if name == "window" else SPELLINGS[name], qkv(200, 190, heads=1)
    check(fn, *args, kinds=ONE)
    [kernel] = explain(fn, args, options=OPTIONS).kernels
    loops = kernel.source.split("    for ")[1:]
    masked = ["valid" in loop.partition("\n    out0")[0] for loop in loops]
    assert masked == [True] * (name == "window") + [False, True]


@pytest.mark.parametrize(
    ("op", "keywords", "first_sees"),
    [
        ("flash", {}, 31),
        ("efficient", {"attn_bias": None, "compute_log_sumexp": False}, 1),
        ("cudnn", {"attn_bias": None, "compute_log_sumexp": False}, 1),
    ],
)
def test_where_each_of_a_gpus_ops_puts_the_diagonal(op, keywords, first_sees):
    fused = getattr(torch.ops.aten, f"_scaled_dot_product_{op}_attention")
    q, k, v = qkv()
    with launches() as seen:
        got = compiled(lambda q, k, v: fused(q, k, v, is_causal=True, **keywords)[0])(q, k, v)

    def expected(q, k, v):
        return sdpa(q, k, v, distances(q, k) + first_sees > 0)

    assert [spec.region.kind for spec in seen] == ONE
    assert_accurate(got, expected(q, k, v), in_float64(expected, (q, k, v)))


def test_probabilities_are_never_rounded_to_fp8():
    """Beside one dominant key, all the others would count as zero."""

    def fn(q, k, v):
        return sdpa(q, k.to(q.dtype), v.to(q.dtype)).to(v.dtype)

    q, k, v = map(torch.zeros_like, qkv(queries=16, keys=256, width=16, heads=1))
    q[..., 0], k[..., 0, 0], v[..., 1:, :] = 4, 7, 8
    with launches() as seen:
        got = compiled(fn)(q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn))
    assert {spec.region.kind for spec in seen} == {"attention"}
    assert got.float().eq(1.5).all()


def test_a_float32_result_that_is_then_subtracted_from_keeps_its_precision():
    def fn(q, k, v):
        wide = torch.promote_types(q.dtype, F32)
        return ((q.to(wide) @ k.to(wide).mT * 0.25).softmax(-1) @ v.to(wide) - v.to(wide)).to(q.dtype)

    q, k, v = qkv(queries=32, keys=32, width=16, dtype=BF16)
    check(fn, q, k, v * 0.05 + 2, kinds=ONE)
