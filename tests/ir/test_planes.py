"""A packed weight is multiplied a plane at a time, and unpacked two codes to an instruction."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from tests.plan.formats import E4M3, FORMATS, fp8, layer_of, nibbles, scales
from tests.support.harness import (
    BF16,
    DEVICE,
    F16,
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    meta,
    of_each_source,
    randn,
)

pytestmark = pytest.mark.numerical

IN_PAIRS = {
    "unsigned": (torch.uint8, lambda w: [w & 15, w >> 4]),
    "masked, then shifted": (torch.uint8, lambda w: [(w & 0xF0) >> 4, w % 16]),
    "signed": (torch.int8, lambda w: [(w << 4) >> 4, w // 16]),
    "unsigned in a signed byte": (torch.int8, lambda w: [w & 15, (w >> 4) & 15]),
    "signed in an unsigned byte": (torch.uint8, lambda w: [(w << 4).char() >> 4, w.char() >> 4]),
    "with an offset": (torch.uint8, lambda w: [(w & 15).char() - 8, 7 - (w >> 4).char()]),
    "two bits": (torch.uint8, lambda w: [(w >> i) & 3 for i in (6, 4, 2, 0)]),
    "across the middle of a word": (torch.int32, lambda w: [(w >> i) & 31 for i in (3, 13, 16, 27)]),
    "signed in a word": (torch.int32, lambda w: [(w << i) >> 28 for i in range(0, 32, 4)]),
}
NEAR_MISSES = {
    "an offset that wraps": (torch.uint8, lambda w: [(w & 15) - 8, (w >> 4) - 8]),
    "left in place": (torch.uint8, lambda w: [w & 0x1E, w & 0xF0]),
    "bits with a gap": (torch.uint8, lambda w: [w & 13, (w >> 4) & 11]),
    "a sign that is partly kept": (torch.int8, lambda w: [(w >> 4) & 63, (w >> 5) & 31]),
    "too many bits": (torch.int32, lambda w: [(w >> i) & 4095 for i in (0, 4, 12, 20)]),
    "a divisor that is no power of two": (torch.uint8, lambda w: [w % 15, w // 15]),
}


@pytest.mark.parametrize("name", IN_PAIRS | NEAR_MISSES)
def test_each_weight_has_eagers_bits(name):
    """Rows of the identity pick single weights, so no sum hides a difference."""
    stored, unpack = (IN_PAIRS | NEAR_MISSES)[name]

    def layer(x, w, scale, zero):
        codes = torch.stack(unpack(w), -1).view(len(w), 2, -1).to(x.dtype)
        return F.linear(x, (codes * scale + zero).flatten(1))

    codes_per_item = len(unpack(torch.zeros(1, dtype=stored)))
    w = torch.randint(256, (48, 256 // codes_per_item * stored.itemsize), dtype=torch.uint8).view(stored)
    for dtype in (BF16, F16) if name.startswith("signed") else (BF16,):
        picks = torch.eye(256, dtype=dtype)[::17]
        args = [x.to(DEVICE) for x in (picks, w, *torch.randn(2, 48, 2, 1, dtype=dtype))]
        with of_each_source("text") as seen:
            got = compiled(layer)(*args)
        assert torch.equal(got, layer(*args))
        [text] = seen
        assert text.count("tl.dot(") == codes_per_item
        assert "lop3" in text or name in NEAR_MISSES


@pytest.mark.parametrize("name", IN_PAIRS | NEAR_MISSES)
def test_so_has_each_that_is_packed_along_n(name):
    stored, unpack = (IN_PAIRS | NEAR_MISSES)[name]

    def layer(x, w, scale, zero):
        return x @ (torch.stack(unpack(w), -1).flatten(1).to(x.dtype) * scale + zero)

    codes_per_item = len(unpack(torch.zeros(1, dtype=stored)))
    w = torch.randint(256, (64, 96 // codes_per_item * stored.itemsize), dtype=torch.uint8).view(stored)
    args = [x.to(DEVICE) for x in (torch.eye(64, dtype=BF16)[::5], w, *torch.randn(2, 96, dtype=BF16))]
    with of_each_source("text") as seen:
        got = compiled(layer)(*args)
    assert torch.equal(got, layer(*args))
    [text] = seen
    assert "lop3" in text or name in NEAR_MISSES


@pytest.mark.gpu
def test_shifts_that_are_loaded_may_be_out_of_range():
    def layer(x, w, shifts, scale):
        return x @ (((w[..., None] >> shifts) & 15).flatten(1) * scale)

    w, shifts = torch.randint(-128, 128, (64, 24), dtype=torch.int8), torch.tensor([4, 0, 9, -1]).char()
    args = [x.to(DEVICE) for x in (torch.eye(64, dtype=BF16)[::5], w, shifts, torch.randn(96, dtype=BF16))]
    with launches() as seen:
        assert torch.equal(compiled(layer)(*args), layer(*args))
    assert seen


@pytest.mark.core
@pytest.mark.parametrize("name", ["words, assigned", "bytes, in halves", "words, reordered"])
def test_the_binary_unpacks_in_pairs(name):
    with torch.device("meta"):
        args = meta(16, 4096, dtype=BF16), *FORMATS[name][1](14336, 4096)
    [kernel] = explain(layer_of(name), args).kernels
    loop = max(re.findall(r"(\$L__BB\w+):(.*?)bra\S*\s+\1;", kernel.assembly, re.DOTALL), key=len)[1]
    weights = 4 * loop.count("mma.sync")
    assert loop.count("lop3") == weights / 2
    assert "cvt.rn.bf16" not in loop
    assert not kernel.spill_bytes


def loads_of_bytes(spec):
    return [spec.region.tensor_of(each).dtype.name for each in spec.region.accesses].count("uint8")


@pytest.mark.parametrize("name", ["bytes, in halves", "bytes, in halves of a group"])
def test_bytes_that_a_cat_reads_twice_are_loaded_once(name):
    tensors = [each.to(DEVICE) for each in FORMATS[name][1](40, 192)]
    picks = torch.eye(192, dtype=BF16, device=DEVICE)[::13]
    for target in ("h100", "mi300x"):  # With planes and without.
        with launches() as seen:
            got = compiled(layer_of(name), simulate=target)(picks, *tensors)
        assert torch.equal(got, layer_of(name)(picks, *tensors))
        [spec] = seen
        assert loads_of_bytes(spec) == 1


def test_so_are_those_of_a_chosen_expert_that_index_a_table():
    def fn(x, w, chosen, table):
        picked = w[chosen]
        return x @ torch.cat([table[(picked & 15).long()], table[(picked >> 4).long()]], -1).mT

    w, chosen = nibbles(3 * 24, 64).view(3, 24, -1).to(DEVICE), torch.tensor([2, 0], device=DEVICE)
    [spec] = check(fn, randn(2, 1, 64), w, chosen, randn(16))
    assert loads_of_bytes(spec) == 1


def test_a_product_with_scales_for_blocks_keeps_its_order():
    def fn(x, w, *block_scales):
        codes = (torch.cat([w & 15, w >> 4], -1).float() - 8).to(E4M3)
        return torch._scaled_mm(x, codes.t(), *block_scales, out_dtype=BF16)

    args = [each.to(DEVICE) for each in (fp8(16, 512), nibbles(256, 512), scales(16, 4), scales(4, 2))]
    with launches() as seen:
        got = compiled(fn)(*args)
    assert loads_of_bytes(*seen)
    x, w, *block_scales = args
    exact = in_float64(torch._scaled_mm, (x, torch.cat([w & 15, w >> 4], -1).t() - 8.0, *block_scales))
    assert_accurate(got, exact.to(BF16), exact)
