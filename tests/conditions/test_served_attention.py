"""Attention as it is served: on pages, with sinks, on a latent, and under masks that lie in memory."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.measure import served_attention as served
from inductor_ext.region.values import Subscript
from inductor_ext.transforms.nest import nest_of
from tests.conditions.running import kinds, run
from tests.support.harness import BF16, DEVICE, F16, assert_accurate, compiled, in_float64, launches, randn
from tests.virtual_gpu import gpu

E4M3 = torch.float8_e4m3fn


def report_of(fn, inputs, **settings):
    with torch.device("meta"):
        inputs = inputs()
    return explain(fn, inputs, **settings), inputs


def is_bounded(spec):
    return bool(nest_of(spec.region)[0].loops[0].ends)


# Pages


def heads_first(q, keys, values, table, lengths):
    """Pages of [head, slot, width] in FP8, with a scale for each head, and attention written out."""
    scales = q[0, :2, :, :1].abs()
    k, v = (x[table].transpose(1, 2).flatten(2, 3).to(q.dtype) * scales for x in (keys, values))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    is_beyond = torch.arange(k.shape[2], device=q.device) >= lengths[:, None]
    return (q @ k.mT * 0.2).masked_fill(is_beyond[:, None, None], -torch.inf).softmax(-1) @ v


def pages(layout=(0, 1, 2, 3), dtype=F16):
    q, keys, values = randn(3, 4, 1, 16), *(randn(40, 12, 2, 16).permute(layout).contiguous() for _ in "kv")
    table = torch.randperm(40)[:33].view(3, 11).to(DEVICE)
    return q, keys.to(dtype), values.to(dtype), table, torch.tensor([132, 1, 50], device=DEVICE)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(E4M3, marks=pytest.mark.slow)])
def test_by_default_pages_are_read_once(dtype):
    report, _ = report_of(served.on_pages, served.pages_inputs(16, 4096, dtype=dtype))
    assert report.totals.launches == len(report.kernels) <= 2
    assert report.totals.moved_bytes < 1.25 * 2 * 16 * 4096 * 8 * 128 * dtype.itemsize


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("fn", "layout", "dtype", "dynamic"),
    [(served.on_pages, (0, 1, 2, 3), F16, True), (heads_first, (0, 2, 1, 3), E4M3, None)],
)
def test_pages_of_any_layout(fn, layout, dtype, dynamic):
    recorded = run(lambda: (fn, pages(layout, dtype)), dynamic=dynamic)
    [attention] = (x.spec for x in recorded.launches if x.kind == "ours" and x.spec.region.is_nested)
    assert any(isinstance(x, Subscript) and not x.clamped for x in attention.region.values)


@pytest.mark.numerical
def test_stale_nan_in_unused_pages_and_slots_does_not_spread():
    q, keys, values, table, lengths = inputs = pages()
    eager, exact = served.on_pages(*inputs), in_float64(served.on_pages, inputs)
    is_used = torch.zeros(40, 12, dtype=torch.bool, device=DEVICE)
    is_used[table] = (torch.arange(132, device=DEVICE) < lengths[:, None]).view(3, 11, 12)
    keys[~is_used] = values[~is_used] = torch.nan
    with launches() as seen:
        assert_accurate(compiled(served.on_pages)(q, keys, values, table, lengths), eager, exact)
    assert is_bounded(seen[0])


@pytest.mark.gpu
@pytest.mark.parametrize("is_loaded", [False, True], ids=["after a length", "a position for each"])
def test_nor_does_it_with_several_queries(is_loaded):
    def fn(q, keys, values, table, ends):
        k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in (keys, values))
        ends = ends if is_loaded else ends[:, :1] + torch.arange(5, device=q.device)
        is_seen = torch.arange(132, device=q.device) < ends[:, None, :, None]
        return F.scaled_dot_product_attention(q, k, v, is_seen, enable_gqa=True)

    _, keys, values, table, _ = pages()
    lengths = torch.tensor([132, 6, 50], device=DEVICE)
    inputs = randn(3, 4, 5, 16), keys, values, table, lengths[:, None] + torch.arange(-4, 1, device=DEVICE)
    eager, exact = fn(*inputs), in_float64(fn, inputs)
    is_used = torch.zeros(40, 12, dtype=torch.bool, device=DEVICE)
    is_used[table] = (torch.arange(132, device=DEVICE) < lengths[:, None]).view(3, 11, 12)
    keys[~is_used] = values[~is_used] = torch.nan
    table[1, 1:] = 99
    with launches() as seen:
        assert_accurate(compiled(fn)(*inputs), eager, exact)
    assert is_bounded(seen[0])


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion would end the process")
def test_a_page_number_out_of_range_fails_the_assertion():
    inputs = pages()
    inputs[3][2, 1] = 40
    with launches() as seen, pytest.raises(Exception, match="index out of bounds"):
        compiled(served.on_pages)(*inputs)
    assert seen[0].region.is_nested


# Sinks


def causal_scores(q, k):
    rows, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return (q @ k.mT * 0.25).masked_fill(keys > rows[:, None] + 60, -torch.inf)


def sink_first(q, k, v, sinks):
    scores = causal_scores(q, k)
    joined = torch.cat([sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1), scores], -1)
    return joined.float().softmax(-1).to(v.dtype)[..., 1:] @ v


def in_the_sum(q, k, v, sinks):
    scores, sinks = causal_scores(q, k).float(), sinks.float().view(-1, 1, 1)
    peak = scores.amax(-1, keepdim=True).maximum(sinks)
    weights = (scores - peak).exp()
    return (weights / (weights.sum(-1, keepdim=True) + (sinks - peak).exp())).to(v.dtype) @ v


def as_a_gate(q, k, v, sinks):
    scores = causal_scores(q, k).float()
    share = (scores.logsumexp(-1, keepdim=True) - sinks.view(-1, 1, 1)).sigmoid()
    return (scores.softmax(-1).to(v.dtype) @ v * share).to(v.dtype)


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("fn", "dynamic"), [(served.with_sinks, None), (sink_first, True), (in_the_sum, None), (as_a_gate, None)]
)
def test_sinks_however_they_are_written(fn, dynamic):
    sinks = torch.tensor([3, -torch.inf, 60, 0], dtype=F16, device=DEVICE)
    inputs = randn(2, 4, 5, 16), randn(2, 4, 70, 16), randn(2, 4, 70, 16), sinks
    with launches() as seen:
        assert_accurate(compiled(fn, dynamic)(*inputs), fn(*inputs), in_float64(fn, inputs))
    assert [spec.region.kind for spec in seen] == ["attention"]


def test_by_default_sinks_cost_no_bytes():
    report, (_, k, v, _) = report_of(served.with_sinks, served.sinks_inputs(16, 4096))
    assert report.totals.launches == len(report.kernels) <= 2
    assert report.totals.moved_bytes < 1.25 * (k.nbytes + v.nbytes)


@pytest.mark.numerical
def test_a_sink_whose_own_probability_is_read():
    def fn(q, k, v, sinks):
        joined = torch.cat([q @ k.mT, sinks], -1).softmax(-1)
        return joined[..., :-1] @ v, joined[..., -1:] * 2, joined[..., 3:9] * 2

    inputs = randn(2, 5, 16), randn(2, 70, 16), randn(2, 70, 16), randn(2, 5, 1)
    with launches() as seen:
        assert_accurate(compiled(fn)(*inputs), fn(*inputs), in_float64(fn, inputs))
    assert seen


# A latent


def assigned_and_written_out(q, latent, rotary, weight):
    keys, values = F.linear(latent, weight).unflatten(-1, (q.shape[1], -1)).transpose(1, 2).chunk(2, -1)
    k = q.new_empty(*keys.shape[:-1], q.shape[-1])
    k[..., : keys.shape[-1]], k[..., keys.shape[-1] :] = keys, rotary[:, None]
    return (q @ k.mT * 0.2).softmax(-1) @ values


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(("fn", "offset"), [(served.on_a_latent, 0), (assigned_and_written_out, 2)])
def test_a_latent_is_not_expanded_and_the_error_bound_holds(fn, offset):
    def build():
        with torch.device("cuda"):
            q, latent, *rest = served.latent_inputs(2, 150, heads=4, rank=64, width=32, rotary=16)()
        return fn, (q, latent + offset, *rest)

    recorded = run(build)
    assert [kind for kind in kinds(recorded) if kind != "attention"] == ["matmul"] * 2
    assert "extern" not in {each.kind for each in recorded.launches}


@pytest.mark.parametrize(("options", "is_expanded"), [({}, False), ({"emulate_precision_casts": True}, True)])
def test_by_default_a_step_reads_only_the_latent(options, is_expanded):
    report, inputs = report_of(served.on_a_latent, served.latent_inputs(16, 4096, heads=16), options=options)
    assert (report.totals.moved_bytes > 1.25 * sum(each.nbytes for each in inputs)) == is_expanded


def expanded(latent, weight):
    return F.linear(latent, weight).unflatten(-1, (4, -1)).transpose(1, 2).chunk(2, -1)


def last_row_only(q, latent, weight):
    k, v = expanded(latent, weight)
    return (q @ k.mT * 0.2).softmax(-1)[:, :, -1:] @ v


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("fn", "dtype", "scales"),
    [
        (lambda q, *rest: F.scaled_dot_product_attention(q, *expanded(*rest)), F16, (300, 1e-3, 16)),
        (last_row_only, BF16, (1, 1, 0.1)),
    ],
    ids=["the queries would overflow", "the products have different rows"],
)
def test_a_latent_is_expanded_where_it_must_be(fn, dtype, scales):
    shapes = (2, 4, 2, 32), (2, 150, 64), (256, 64)
    inputs = [randn(*shape, dtype=dtype, std=std) for shape, std in zip(shapes, scales, strict=True)]
    with launches() as seen:
        assert_accurate(compiled(fn)(*inputs), fn(*inputs), in_float64(fn, inputs))
    assert seen


# Masks in memory


def masks():
    rows, keys = torch.arange(40)[:, None], torch.arange(1100)
    documents = ((keys // 300 == rows // 12) & (keys % 7 > 0)).expand(2, 1, -1, -1).clone()
    documents[1, 0, 3] = False
    padding = (keys >= torch.tensor([[700], [0]])) & (keys < torch.tensor([[1100], [90]]))
    return {"documents": documents.to(DEVICE), "padding": padding[:, None, None].to(DEVICE)}


def with_a_finite_fill(q, k, v, kept):
    return (q @ k.mT * 0.25 + torch.where(kept, 0, torch.finfo(BF16).min).to(q.dtype)).softmax(-1) @ v


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("fn", "mask"),
    [(with_a_finite_fill, "documents"), (F.scaled_dot_product_attention, "padding")],
    ids=["a row with no key sees all", "fused"],
)
def test_a_mask_in_memory_bounds_the_loop(fn, mask):
    def build():
        q, k, v = (randn(2, 2, count, 16, dtype=BF16) for count in (40, 1100, 1100))
        return (lambda *each: fn(*each)), (q, k, v, masks()[mask])

    ours = [each.spec for each in run(build).launches if each.kind == "ours"]
    assert is_bounded(next(spec for spec in ours if spec.region.is_nested))


@pytest.mark.numerical
def test_a_row_that_an_earlier_mask_leaves_only_padding_sees_that():
    def fn(q, k, v, kept):
        future = torch.arange(1024, device=q.device) > torch.arange(40, device=q.device)[:, None]
        padding = torch.where(kept, 0, torch.finfo(BF16).min).to(q.dtype)
        return ((q @ k.mT * 0.25).masked_fill(future, -torch.inf) + padding).softmax(-1) @ v

    inputs = *(randn(1, 2, n, 16, dtype=BF16) for n in (40, 1024, 1024)), torch.arange(1024).to(DEVICE) >= 20
    with launches() as seen:
        assert_accurate(compiled(fn)(*inputs), fn(*inputs), in_float64(fn, inputs))
    assert any(spec.region.is_nested for spec in seen)


@pytest.mark.numerical
def test_layers_share_the_spans_of_a_mask_and_read_nothing_beyond_them():
    def fn(q, k, v, kept):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v, kept), k, v, kept)

    inputs = q, k, v, kept = (
        randn(2, 2, 1, 16),
        randn(2, 2, 1100, 16),
        randn(2, 2, 1100, 16),
        masks()["padding"],
    )
    eager, exact = fn(*inputs), in_float64(fn, inputs)
    with launches() as seen:
        got = compiled(fn)(q, *(x.masked_fill(~kept.mT, torch.nan) for x in (k, v)), kept)
    assert_accurate(got, eager, exact)
    assert [spec.region.kind for spec in seen].count("reduction") == 1


@pytest.mark.numerical
def test_a_position_for_each_query_bounds_the_loop():
    def fn(q, k, v, positions):
        return F.scaled_dot_product_attention(
            q, k, v, torch.arange(200, device=q.device) <= positions[:, None]
        )

    positions = torch.randint(-3, 150, (37,), device=DEVICE)
    positions[5] = 2**63 - 1
    inputs = randn(1, 2, 37, 16), randn(1, 2, 200, 16), randn(1, 2, 200, 16), positions
    with launches() as seen:
        assert_accurate(compiled(fn)(*inputs), fn(*inputs), in_float64(fn, inputs))
    assert is_bounded(seen[0])


@pytest.mark.core
@pytest.mark.virtual_gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_cudas_own_spellings_of_a_mask_keep_their_bounds(backend):
    def fn(q, k, v, filled):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, v, torch.arange(1028, device=q.device)[None] < filled)

    q, k, v = (randn(1, 2, count, 64) for count in (2, 1028, 1028))
    with gpu.recording() as recorded:
        got = torch.compile(fn, backend="inductor_ext", options={"claim": "all"})(
            q, k, v, torch.tensor(77).cuda()
        )
    filled = q, k[:, :, :77], v[:, :, :77]
    assert_accurate(
        got, F.scaled_dot_product_attention(*filled), in_float64(F.scaled_dot_product_attention, filled)
    )
    assert is_bounded(next(x.spec for x in recorded.launches if x.kind == "ours" and x.spec.region.is_nested))
