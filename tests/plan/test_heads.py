"""A head and its loss: scored in the epilogue, trained in pieces, or overwritten by its gradient."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from tests.plan.losses import LOSSES, flat_loss, log_probabilities, wide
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
)
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.numerical

TOKENS, VOCABULARY, WIDTH = 8192, 128256, 4096
LOGITS_BYTES = 2 * TOKENS * VOCABULARY
SCORES = ["matmul", "reduction"]
MARKS = {"plain": pytest.mark.core} | dict.fromkeys(
    ("indexed", "with a z-loss", "classes in the middle"), pytest.mark.slow
)


def inputs(tokens=9, vocabulary=600, dtype=BF16):
    labels = torch.randint(vocabulary, (2, tokens), device=DEVICE)
    labels[0, 1], labels[1, 2], labels[1, 3] = -100, vocabulary - 1, 0
    return randn(2, tokens, 32, dtype=dtype), randn(vocabulary, 32, dtype=dtype, std=0.4), labels


def stores_logits(specs, vocabulary=600):
    return any(vocabulary in tensor.shape[-1:] for spec in specs for tensor in spec.region.outputs)


def trained(loss, trains_head=True):
    """The loss and its gradients, for an incoming gradient that differs from element to element."""

    def step(x, w, labels):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_(trains_head)
        result = loss(x, w, labels)
        seed = torch.arange(result.numel(), device=x.device).view(result.shape) % 3 - 0.5
        return result.detach(), torch.autograd.grad(result, (x, w)[: 1 + trains_head], seed.to(result.dtype))

    return step


def assert_trains(loss, ours, args, trains_head=True):
    with launches() as seen:
        got = trained(ours, trains_head)(*args)
    step = trained(loss, trains_head)
    assert_accurate(got, step(*args), in_float64(step, args))
    return seen


SCORERS = {
    "log-probabilities": lambda z, y: log_probabilities(z, y),
    "the last position's": lambda z, y: log_probabilities(z[:, -1], y[:, -1]),
    "a probability": lambda z, y: wide(z).softmax(-1).gather(-1, y.clamp(min=0)[..., None]),
    "logsumexp": lambda z, y: wide(z).logsumexp(-1),
    "argmax": lambda z, y: z.argmax(-1),
    "a maximum and its place": lambda z, y: tuple(z.max(-1, keepdim=True)),
    "moments": lambda z, y: torch.var_mean(wide(z), -1),
}


@pytest.mark.parametrize("name", SCORERS)
def test_scoring_stores_no_logits(name):
    seen = check(lambda x, w, y: SCORERS[name](F.linear(x, w), y), *inputs(), kinds=SCORES)
    assert not stores_logits(seen)


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "with entropy"])
@pytest.mark.sampled
def test_a_loss_without_gradients_stores_no_logits(name):
    args = inputs(vocabulary=601)
    with launches() as seen:
        got = compiled(LOSSES[name])(*args)
    assert [spec.region.kind for spec in seen[:2]] == SCORES
    assert not stores_logits(seen, 601)
    assert_accurate(got, LOSSES[name](*args), in_float64(LOSSES[name], args))


def test_scoring_keeps_infinities_and_nan():
    def scores(x, w, bias, labels):
        z = F.linear(x, w) + bias
        return log_probabilities(z, labels), z.argmax(-1)

    (x, w, labels), bias = inputs(dtype=F32), torch.zeros(2, 9, 600, device=DEVICE)
    bias[0, 0, :512], bias[0, 2], bias[0, 3, 300], bias[0, 4, 7] = (
        -torch.inf,
        -torch.inf,
        torch.nan,
        torch.inf,
    )
    check(scores, x, w, bias, labels, kinds=SCORES, verify=True)


def test_one_graph_scores_any_tokens_and_any_vocabulary():
    def scores(x, w, labels):
        return log_probabilities(F.linear(x, w)[:, :-1], labels[:, 1:])

    ours = compiled(scores, dynamic=True)
    for sizes in ((9, 600), (21, 257)):
        args = inputs(*sizes)
        with launches() as seen, torch._dynamo.config.patch(error_on_recompile=True):
            assert_accurate(ours(*args), scores(*args), in_float64(scores, args))
        assert [spec.region.kind for spec in seen] == SCORES


@pytest.mark.parametrize("name", ["plain", "with entropy"])
def test_a_label_out_of_range_is_caught(name):
    if DEVICE == "cuda":
        pytest.skip("a failed assertion would end the process's use of the GPU")
    x, w, labels = inputs()
    labels[0, 0] = 600
    with pytest.raises(Exception, match="index out of bounds"):
        compiled(LOSSES[name], chunk_loss=True)(x, w, labels)


@pytest.mark.parametrize("name", [pytest.param(x, marks=MARKS.get(x, ())) for x in LOSSES])
@pytest.mark.sampled
def test_training_in_pieces(name):
    trains_head = name != "unreduced, from shifted states"
    seen = assert_trains(LOSSES[name], compiled(LOSSES[name], chunk_loss=True), inputs(), trains_head)
    assert sum(spec.region.kind == "matmul" for spec in seen) >= 7
    assert not any(600 in tensor.shape for spec in seen for tensor in spec.region.outputs)


@pytest.mark.parametrize("name", ["shifted, capped, weighted and smoothed", "gathered", "indexed"])
def test_training_with_saved_logits(name):
    assert assert_trains(LOSSES[name], compiled(LOSSES[name]), inputs())


@pytest.mark.slow
def test_pieces_serve_any_number_of_tokens_and_a_batch_that_is_all_ignored():
    def loss(x, w, labels):
        return flat_loss(F.linear(x, w)[:, :-1], labels[:, 1:])

    ours = compiled(loss, dynamic=True, chunk_loss=True)
    assert_trains(loss, ours, inputs())
    x, w, labels = inputs(21)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert not stores_logits(assert_trains(loss, ours, (x, w, labels)))
        result, gradients = trained(ours)(x, w, torch.full_like(labels, -100))
    assert result.isnan()
    assert not any(each.any() for each in gradients)


def test_a_tied_weight_gets_both_gradients():
    def loss(x, w, labels):
        return flat_loss(F.linear(x + F.embedding(labels.clamp(min=0), w), w), labels)

    assert not stores_logits(assert_trains(loss, compiled(loss, chunk_loss=True), inputs(dtype=F32)))


def test_the_report_says_when_the_caller_keeps_the_logits():
    def step(x, w, labels):
        z = F.linear(x, w)
        return flat_loss(z, labels), z

    args = meta(256, 64).requires_grad_(), meta(1024, 64), meta(256, dtype=torch.int64)
    assert "the logits leave the compiled function" in " ".join(
        str(explain(step, args, options={"chunk_loss": True})).split()
    )


def large_step(name, mode):
    def step(*args):
        loss = LOSSES[name](*args)
        return loss if mode == "scores" else loss.sum().backward()

    x, w = meta(2, TOKENS // 2, WIDTH, dtype=BF16), meta(VOCABULARY, WIDTH, dtype=BF16)
    labels = meta(2, TOKENS // 2, dtype=torch.int64)
    return step, (x.requires_grad_(mode != "scores"), w.requires_grad_(mode == "trains the head"), labels)


@pytest.mark.parametrize(
    ("name", "mode", "chunk_loss", "most"),
    [
        pytest.param("plain", "scores", False, 0.05, marks=pytest.mark.core),
        pytest.param("plain", "trains", False, 1.1, marks=pytest.mark.core),
        ("shifted, capped, weighted and smoothed", "trains", False, 1.1),
        ("gathered", "trains", False, 1.1),
        ("with a learned scale", "trains", False, 2.01),
        pytest.param("with mean logits", "trains", True, 0.2, marks=pytest.mark.slow),
        ("plain", "trains", True, 0.2),
        ("plain", "trains the head", True, 0.2 + (2 + 4) * VOCABULARY * WIDTH / LOGITS_BYTES),
    ],
)
@pytest.mark.sampled
def test_the_peak_at_a_real_size(name, mode, chunk_loss, most):
    report = explain(*large_step(name, mode), options={"chunk_loss": chunk_loss})
    assert report.totals.peak_bytes <= most * LOGITS_BYTES
    assert report.inductors_totals.peak_bytes >= max(LOGITS_BYTES, 0.99 * report.totals.peak_bytes)
    assert not any(kernel.spill_bytes for kernel in report.kernels)
    if chunk_loss:  # Inductor is not charged for the product that only we compute again.
        assert report.inductors_totals.predicted_us < 0.85 * report.totals.predicted_us


def small_step():
    x, w = randn(2, 1024, 32, dtype=BF16).requires_grad_(), randn(4096, 32, dtype=BF16)
    labels = x.new_zeros(2, 1024, dtype=torch.int64)
    return lambda: LOSSES["plain"](x, w, labels).backward()


def peak_on_the_virtual_gpu(options):
    with gpu.recording() as recorded, gpu.counting_only():
        torch.compile(small_step(), backend="inductor_ext", options=options)()
    return recorded.peak_bytes


@pytest.mark.parametrize(("options", "most"), [({}, 1.1), ({"chunk_loss": True}, 0.2)])
@pytest.mark.sampled
def test_the_virtual_gpus_allocations_agree(options, most):
    peak_bytes = gpu.call(peak_on_the_virtual_gpu, options)
    assert peak_bytes <= most * 2 * 2048 * 4096
    assert explain(small_step(), (), options=options).totals.peak_bytes == pytest.approx(peak_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("chunk_loss", "most"), [(False, 1.1), pytest.param(True, 0.2, marks=pytest.mark.slow)]
)
def test_the_peak_with_shifted_logits_and_every_size_dynamic(chunk_loss, most):
    _, args = large_step("plain", "trains")

    def step(x, w, labels):
        flat_loss(F.linear(x, w)[:, :-1], labels[:, 1:]).backward()

    report = explain(step, args, options={"chunk_loss": chunk_loss}, dynamic=True)
    assert report.totals.peak_bytes <= most * LOGITS_BYTES


def test_the_report_says_when_the_loss_is_out_of_sight():
    args = meta(256, 64).requires_grad_(), meta(1024, 64)
    assert "no graph break" in " ".join(str(explain(F.linear, args, options={"chunk_loss": True})).split())


def test_a_saved_statistic_agrees_with_the_saved_product():
    def loss(x, w, labels):
        z = F.linear(x, w) + x[..., :1]
        return (z.softmax(-1) * z).sum()

    x, w, labels = inputs(vocabulary=32)
    assert assert_trains(loss, compiled(loss), (x, w * 8, labels))


def test_the_peak_with_an_odd_vocabulary():
    args = (
        meta(8192, 768, dtype=BF16).requires_grad_(),
        meta(50257, 768, dtype=BF16),
        meta(8192, dtype=torch.int64),
    )
    report = explain(lambda *args: LOSSES["plain"](*args).backward(), args)
    assert report.totals.peak_bytes <= 1.1 * 2 * 8192 * 50257
