"""By default we are predicted to be no slower than Inductor, and to need no more memory.

`python -m tests.plan.test_never_slower 0 200` tries more of the random programs.
"""

import contextlib
import sys
import warnings

import pytest
import torch

from inductor_ext import explain
from schedules.target import target_named
from tests.fuzz.generate import generate
from tests.support.harness import BF16, meta

MOST_TIME, MOST_TIME_FOR_MEMORY, MOST_MEMORY = 1.02, 1.1, 1.05
L2_BYTES = target_named("h100").chip.l2_bytes


def excess(report):
    """What is wrong with a report's totals, if anything."""
    ours, theirs = report.totals, report.inductors_totals
    spares_a_product = theirs.peak_bytes - ours.peak_bytes > L2_BYTES / 2
    if ours.predicted_us > (MOST_TIME_FOR_MEMORY if spares_a_product else MOST_TIME) * theirs.predicted_us:
        return f"{ours.predicted_us:.1f} us against {theirs.predicted_us:.1f}"
    partial_bytes = max((x._work.moved_bytes for x in report.kernels if "_merge" in x.name), default=0)
    if ours.peak_bytes - partial_bytes > MOST_MEMORY * theirs.peak_bytes:
        return f"a peak of {ours.peak_bytes} bytes against {theirs.peak_bytes}"
    return None


def loaded(source):
    scope = {}
    exec(source, scope)
    scope["DEVICE"] = "meta"
    with torch.device("meta"):
        return scope, scope["inputs"](scope["SIZES"][0])


def runs(source):
    """Streams need a GPU, and a program that was drawn at small sizes need not hold at large ones."""
    scope, inputs = loaded(source)
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        return "torch.cuda.stream(" not in source and scope["program"](*inputs) is not None
    return False


def report_of(source):
    scope, inputs = loaded(source)

    def learning(inputs):
        floats = (x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point())
        return [x for x in floats if scope["GRADIENTS"] and x.element_size() > 1]

    def step(*inputs):
        outputs = scope["program"](*inputs)
        if ends := [each for each in outputs if each.requires_grad]:
            return torch.autograd.grad(ends, learning(inputs), [x.detach() for x in ends], allow_unused=True)
        return outputs

    for tensor in learning(inputs):
        tensor.requires_grad_()
    # Across the graph break in `step`, torch replays some returned views on the wrong tensor.
    with warnings.catch_warnings(), torch._functorch.config.patch(view_replay_for_aliased_outputs=False):
        warnings.simplefilter("ignore", UserWarning)
        return explain(step, inputs, dynamic=scope["DYNAMIC"])


def programs(first, stop):
    found = {seed: generate(seed, realistic=True) for seed in range(first, stop)}
    return {seed: source for seed, source in found.items() if runs(source)}


@pytest.mark.parametrize("first", range(0, 30, 10))
@pytest.mark.sampled
def test_random_programs(first):
    reports = {seed: report_of(source) for seed, source in programs(first, first + 10).items()}
    assert any(report.kernels for report in reports.values())
    assert {seed: fault for seed, report in reports.items() if (fault := excess(report))} == {}


def pairwise_terms(x, y, v):
    terms = torch.exp(-(x[:, None] - y).square())
    return terms @ v, terms.sum(-1)


def masked_maximum(x, kept):
    return x.masked_fill(~kept, -torch.inf).amax(-1)


def attention_in_training(q, k, v, bias):
    result = (q @ k.mT * 0.125 + bias).tanh().softmax(-1) @ v
    return torch.autograd.grad(result, (q, k, v), result.detach())


def saved_rows_of_odd_length(x, w):
    result = (x @ w).float()[:, :-1].square().mean(-1)
    return torch.autograd.grad(result, (x, w), result.detach())


ORDINARY = {
    saved_rows_of_odd_length: lambda: (meta(448, 64, 64).requires_grad_(), meta(64, 8224).requires_grad_()),
    pairwise_terms: lambda: (meta(8192, dtype=BF16), meta(8192, dtype=BF16), meta(8192, 64, dtype=BF16)),
    masked_maximum: lambda: (meta(2000, 32, 180), meta(2000, 1, 180, dtype=torch.bool)),
    attention_in_training: lambda: (
        *(meta(4, 16, 1024, 64).requires_grad_() for _ in "qkv"),
        meta(1024, 1024),
    ),
}


@pytest.mark.parametrize("fn", ORDINARY, ids=lambda fn: fn.__name__)
def test_ordinary_programs(fn):
    assert excess(explain(fn, ORDINARY[fn]())) is None


if __name__ == "__main__":
    for seed, source in programs(*map(int, sys.argv[1:])).items():
        print(seed, excess(report_of(source)) or "holds", flush=True)
