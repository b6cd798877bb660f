"""What joins a matmul, and what must not."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.region.values import Apply
from tests.support.harness import (
    BF16,
    DEVICE,
    F32,
    check,
    compiled,
    keeps_round_trips,
    launches,
    meta,
    randn,
    weight,
)
from tests.support.wrappers import inductors_kernels

pytestmark = pytest.mark.numerical


def ops(spec):
    return {value.op for value in spec.region.values if isinstance(value, Apply)}


WHOLLY_FUSED = {
    "broadcasts": lambda y, z: y * z[0] + z[:, :1] - z[3, 5],
    "several outputs": lambda y, z: (y, y.relu(), y > z, (y + z).float()),
    "head layout": lambda y, z: (y + z).view(2, 12, 5, 8).permute(0, 2, 1, 3).contiguous(),
    "broadcast over heads": lambda y, z: y.view(2, 12, 5, 8) * z[:12, None, :8],
    "reshape across rows": lambda y, z: y.view(16, 60).t() + z.view(60, 16),
    "slices": lambda y, z: (y[:, 3:35:2].exp() * z[:, :16], y[5] + z[0], y[-4:, -3:].neg()),
    "split": lambda y, z: [piece.sigmoid() for piece in y.split([8, 32], -1)],
    "flip": lambda y, z: y.flip(1) + z,
    "producers of a side input": lambda y, z: y * (1 + F.silu(z)),
    "concatenated side input": lambda y, z: y + torch.cat([-z[:, 25:], z[:, :25]], 1),
    "causal mask": lambda y, z: y.masked_fill(torch.ones_like(y, dtype=torch.bool).triu(1), -torch.inf),
    "diamond": lambda y, z: y * torch.sigmoid(1.702 * y) + y,
}


@pytest.mark.parametrize("name", WHOLLY_FUSED)
def test_the_whole_epilogue_is_in_the_kernel(name):
    with inductors_kernels() as others:
        check(lambda x, w, z: WHOLLY_FUSED[name](x @ w, z), randn(24, 48), weight(48, 40), randn(24, 40))
    assert not others


NOT_AT_ITS_OWN_INDEX = {
    "transpose": lambda y: y + y.t(),
    "shift": lambda y: y[1:] - y[:-1],
    "row": lambda y: y * y[0],
    "outer": lambda y: y[:, :, None] + torch.arange(3, device=y.device),
    "roll": lambda y: y + torch.cat([y[5:], y[:5]]),
}


@pytest.mark.parametrize("name", NOT_AT_ITS_OWN_INDEX)
def test_a_read_of_another_element_stays_outside(name):
    [spec] = check(lambda x, w: NOT_AT_ITS_OWN_INDEX[name](x @ w), randn(40, 32), weight(32, 40))
    assert not ops(spec)


def test_what_inductor_folds_into_its_next_kernel_is_not_stored():
    def fn(x, w):
        wide = (x @ w).float()
        return (wide * wide).cumsum(-1) + wide

    [spec] = check(fn, randn(24, 32), weight(32, 40))
    assert [tensor.dtype.name for tensor in spec.region.outputs] == ["float16"]


def test_a_side_input_that_depends_on_the_product_makes_no_cycle():
    def fn(x, w):
        y = x @ w
        return y + torch.sort(y).values

    [spec] = check(fn, randn(24, 32), weight(32, 40))
    assert not ops(spec)


def test_a_residual_stream_is_cut_at_each_layer_and_the_layers_share_a_kernel():
    def fn(x, weights):
        for w in weights:
            x = x + (x @ w).tanh()
        return x

    specs = check(fn, randn(24, 32), [weight(32, 32) for _ in range(4)], kinds=["matmul"] * 4)
    assert len(set(specs)) == 1


@pytest.mark.core
def test_a_long_chain_is_cut_at_the_limit():
    def fn(x, w):
        y = x @ w
        for _ in range(200):
            y = y.abs() - 0.25
        return y

    [kernel] = explain(fn, (meta(32, 32), meta(32, 32)), options={"claim": "all"}).kernels
    assert 32 < kernel.source.count("tl.abs") <= 64


@keeps_round_trips
def test_an_explicit_narrowing_cast_rounds():
    x, w = randn(16, 32, dtype=F32), weight(32, 16, F32)
    with launches() as seen:
        got = compiled(lambda x, w: (x @ w).bfloat16().float() * 2)(x, w)
    assert len(seen) == 1
    assert torch.equal(got, got.bfloat16().float())


def test_emulated_casts_give_eagers_bits():
    def fn(x, w, z):
        return ((x @ w) * z + z) * 0.3 - z

    x, w = (torch.randint(-20, 20, shape, device=DEVICE).to(BF16) for shape in ((16, 32), (32, 24)))
    z = randn(16, 24, dtype=BF16)
    with launches() as seen:
        assert torch.equal(compiled(fn, emulate_precision_casts=True)(x, w, z), fn(x, w, z))
    assert len(seen) == 1


@pytest.mark.core
def test_a_saved_preactivation_is_a_second_output_and_the_backward_is_ours():
    def gradients(model, *tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(model(*leaves), leaves, torch.ones(24, 16, device=DEVICE))

    def mlp(x, up, down):
        return F.gelu(x @ up) @ down

    tensors = randn(24, 32, dtype=F32), weight(32, 40, F32), weight(40, 16, F32)
    with launches() as seen, inductors_kernels() as others:
        got = gradients(compiled(mlp), *tensors)
    assert [len(spec.region.outputs) for spec in seen] == [2, 1, 1, 1, 1, 1]
    assert not others
    torch.testing.assert_close(got, gradients(mlp, *tensors))


def test_dropout_takes_its_random_numbers_as_an_input():
    x, w = randn(64, 32), weight(32, 64)
    with launches() as seen:
        got = compiled(lambda x, w: F.dropout(x @ w, 0.25))(x, w)
    kept = got != 0
    assert len(seen) == 1
    assert 0.7 < kept.float().mean() < 0.8
    torch.testing.assert_close(got[kept], (x @ w / 0.75)[kept], atol=4e-3, rtol=2e-3)


@pytest.mark.numerical
@pytest.mark.parametrize("rows", [2, 16])
def test_in_decoding_a_rotary_embedding_of_any_width_needs_one_accumulator(rows):
    def rotary(x, w, cos, sin):
        y = F.linear(x, w).view(rows, -1, 96)
        return y * cos + torch.cat([-y[..., 48:], y[..., :48]], -1) * sin

    [spec] = check(rotary, randn(rows, 64), weight(64, 192).T.contiguous(), *randn(2, rows, 1, 96))
    assert len(spec.region.dots) == 1


@pytest.mark.numerical
def test_a_rotary_embedding_that_unbinds_its_pairs():
    def rotary(x, w, cos, sin):
        a, b = (x @ w).view(5, -1, 8, 2).unbind(-1)
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(2)

    [spec] = check(rotary, randn(5, 64), weight(64, 48), *randn(2, 5, 1, 8))
    assert spec.region.outputs[0].shape[-1] == 2
