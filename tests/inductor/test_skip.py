"""`skip` leaves a kernel's work to Inductor, and the other kernels as they are."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.cli import llama
from inductor_ext.errors import SkipWarning
from tests.support.harness import check, compiled, launches, meta, randn, weight


def names(fn, args, **options):
    return [kernel.name for kernel in inductor_ext.explain(fn, args, options=options).kernels]


@pytest.mark.parametrize("position", [0, 1])
def test_one_kernel_goes_and_the_other_stays(position):
    def fn(x, w):
        return (x @ w).relu(), x.softmax(0)

    args = randn(40, 64), weight(64, 48)
    both = names(fn, args, claim="all")
    skipped, kept = both[position], both[1 - position]
    [spec] = check(fn, *args, kinds=[kept.split("_")[0]], skip=[skipped])
    assert spec.name == kept
    [declined, *_] = inductor_ext.explain(fn, args, options={"claim": "all", "skip": skipped}).declined
    assert "skip" in declined.reason


def layer(x, gain, gate, up, down):
    h = F.rms_norm(x, x.shape[-1:], gain)
    return x + (F.silu(h @ gate) * (h @ up)) @ down


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (layer, [(128, 576), (576,), (576, 1536), (576, 1536), (1536, 576)]),
        (lambda x, w: x @ w, [(64, 65536), (65536, 64)]),
        (lambda x, w: x @ w, [(4096, 4097), (4097, 4096)]),
        (lambda x: x.softmax(-1), [(2, 1 << 20)]),
        (lambda x, w: F.layer_norm(x @ w, (64,)), [(40, 64), (64, 64)]),
    ],
    ids=["folded and gated", "split along K", "padded", "two stages", "a norm in the epilogue"],
)
@pytest.mark.parametrize("claim", ["faster", "all"])
def test_skipping_every_name_leaves_no_kernel(fn, shapes, claim):
    args = [meta(*shape) for shape in shapes]
    found = names(fn, args, claim=claim)
    assert found or claim == "faster"
    assert names(fn, args, claim=claim, skip=found) == []


def test_skipping_every_name_of_a_model_leaves_no_kernel():
    model, args = llama.build(llama.SIZES["toy"], "meta"), [meta(1, 128, dtype=torch.int64)]
    found = names(model, args)
    assert found
    assert names(model, args, skip=found) == []


def test_a_name_that_matches_nothing_warns(uncached):
    args = randn(8, 64), weight(64, 32)
    with pytest.warns(SkipWarning, match="matmul_0123abcd"):
        names(torch.mm, args, skip="matmul_0123abcd")
    with pytest.warns(SkipWarning, match="matmul_0123abcd"):
        check(torch.mm, *args, skip="matmul_0123abcd")


def test_a_name_of_the_backward_pass_does_not_warn_in_the_forward_pass(uncached):
    def step(x, w):
        y = torch.mm(x, w)
        y.backward(y.detach())

    x, w = randn(8, 64), weight(64, 32).requires_grad_()
    _, backward = names(step, (x, w), claim="all")
    with warnings.catch_warnings(action="error", category=SkipWarning), launches() as seen:
        compiled(step, skip=backward)(x, w)
    assert len(seen) == 1


@pytest.mark.parametrize("skip", ["gelu", ["matmul"], [3], True])
def test_what_is_not_a_kernels_name_is_refused(skip):
    with pytest.raises(ValueError, match="skip takes kernel names"):
        names(torch.mm, (meta(8, 8), meta(8, 8)), skip=skip)
