"""`verify` passes right kernels, however ill-conditioned the program, and catches wrong ones."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import kernel
from inductor_ext.errors import Mismatch
from inductor_ext.verify import compare
from tests.support.harness import BF16, F32, compiled, launches, randn, weight


def rotary(x, w):
    y = (x @ w).view(-1, 4, 16)
    return y * 0.5 + torch.cat([-y[..., 8:], y[..., :8]], -1)


def head_norm(x, w):
    y = (x @ w).view(-1, 4, 16).float()
    return y * (y * y).mean(-1, keepdim=True).rsqrt()


PROGRAMS = {
    "gelu": lambda x, w: F.gelu(x @ w + 1),
    "comparison": lambda x, w: (x @ w > 0.1, (x @ w).floor().to(torch.int32)),
    "pole": lambda x, w: 1 / (x @ w),
    "rotary": rotary,
    "head norm": head_norm,
    "softmax": lambda x, w: (x * 30).masked_fill(x > 1, -torch.inf).softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x + 100, x.shape[-1:]),
    "argmax": lambda x, w: x.sin().max(0),
    "cross entropy": lambda x, w: F.cross_entropy(x, torch.arange(len(x), device=x.device)),
    "not finite": lambda x, w: (x.log().sum(-1), (x * 100).exp().amax(-1)),
}


@pytest.fixture
def verified(monkeypatch):
    names = []

    def counted(name, *rest):
        names.append(name)
        compare.run_verified(name, *rest)

    monkeypatch.setattr(kernel, "run_verified", counted)
    return names


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("name", PROGRAMS)
def test_right_kernels_pass(name, dtype, verified):
    with launches() as seen:
        compiled(PROGRAMS[name], verify=True)(randn(37, 72, dtype=dtype), weight(72, 64, dtype))
    assert seen
    assert verified == [spec.name for spec in seen]


@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_products_at_the_ends_of_the_range_pass(scale, verified):
    compiled(torch.mm, verify=True)(randn(40, 64, dtype=F32, std=scale), randn(64, 40, dtype=F32, std=scale))
    assert len(verified) == 1


def test_either_writer_of_a_repeated_position_may_win(verified):
    def write(x, w, cache, positions):
        cache[positions] = x @ w

    cache = randn(20, 32)
    compiled(write, verify=True)(randn(3, 64), weight(64, 32), cache, cache.new_tensor([0, 5, 0]).long())
    assert "scatter" in verified[0]


def test_only_the_first_call_is_checked(verified):
    fn, x = compiled(lambda x: x.sum(-1), verify=True), randn(5, 40)
    assert torch.equal(fn(x), fn(x))
    assert len(verified) == 1


@pytest.mark.parametrize("box", [1024, 1 << 22])
@pytest.mark.parametrize("name", ["gelu", "rotary", "head norm", "softmax", "layer norm"])
def test_one_element_that_is_a_thousandth_off_is_caught(name, box, monkeypatch):
    def with_a_fault(kernel_name, region, launch, tensors, sizes):
        def faulty():
            launch()
            last_row = tensors[-1].view(37, -1)[-1]
            last_row[last_row.abs().argmax()] *= 1.01 if name == "layer norm" else 1.001

        compare.run_verified(kernel_name, region, launch, tensors, sizes)
        compare.run_verified(kernel_name, region, faulty, tensors, sizes)

    monkeypatch.setattr(kernel, "run_verified", with_a_fault)
    monkeypatch.setattr(compare, "_BOX_ELEMENTS", box)
    with pytest.raises(Mismatch, match=r"_\w{8} disagrees with ATen: element \d+ of out0 .*skip"):
        compiled(PROGRAMS[name], verify=True)(randn(37, 72, dtype=F32), weight(72, 64, F32))


def test_a_fault_in_the_emitted_text_is_caught(monkeypatch):
    build = kernel.pipeline.build

    def broken(*args):
        built = build(*args)
        assert "tl.maximum" in built.source.text
        text = built.source.text.replace("tl.maximum", "tl.minimum")
        return replace(built, source=replace(built.source, text=text))

    monkeypatch.setattr(kernel.pipeline, "build", broken)
    with pytest.raises(Mismatch):
        compiled(lambda x, w: (x @ w).relu(), verify=True)(randn(20, 32), weight(32, 24))
