"""What Inductor's kernels and ours need beside loads and products gives torch's results."""

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.language.extra import libdevice

from tests.virtual_gpu.emulator.launch import Fault, run, unsupported_lines
from tests.virtual_gpu.emulator.tests.offline import prepared, run_on_h100

F16, BF16, F32, F64, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn


@triton.jit
def convert(x, out):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.parametrize("narrow", [F16, BF16, FP8, torch.float8_e5m2])
def test_conversions_have_torchs_bits(narrow):
    every = (
        torch.arange(256**narrow.itemsize)
        .to(torch.int16 if narrow.itemsize == 2 else torch.uint8)
        .view(narrow)
    )
    wide, back = torch.zeros(len(every)), torch.zeros(4 * len(every), dtype=narrow)
    run(*prepared(convert, 90, len(every) // 256, every, wide))
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    finite = wide.nan_to_num(0, 0, 0).sort().values
    between = torch.cat([finite * (1 - share) + finite.roll(1) * share for share in (0, 0.499, 0.5, 0.501)])
    run(*prepared(convert, 90, len(between) // 256, between, back))
    assert torch.equal(back.float(), between.to(narrow).float())


@triton.jit
def rare_arithmetic(x, out):
    i = tl.arange(0, 128)
    a, limit = tl.load(x + i), tl.abs(tl.load(x + 127 - i))
    tl.store(out + i, tl.clamp(a, -limit, limit))
    tl.store(out + 128 + i, libdevice.isinf(a))
    tl.store(out + 256 + i, a.to(tl.bfloat16, fp_downcast_rounding="rtz"))
    tl.store(out + 384 + i, a.to(tl.int32))


def test_rare_arithmetic():
    x, out = torch.randn(128) * 9, torch.zeros(4, 128, dtype=F64)
    x[:2] = torch.tensor([torch.inf, -torch.inf])
    run_on_h100(rare_arithmetic, 1, x, out)
    limit, truncated = x.flip(0).abs(), (x.view(torch.int32) & -65536).view(F32)
    saturated = x.double().clamp(-(2**31), 2**31 - 1).trunc()
    assert torch.equal(out, torch.stack([x.clamp(-limit, limit), x.isinf(), truncated, saturated]))


@triton.jit
def library_calls(x, y, out):
    i = tl.arange(0, 128)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (
        libdevice.sin(a),
        libdevice.cos(a),
        libdevice.tan(a),
        libdevice.lgamma(b),
        libdevice.pow(tl.abs(a), b),
        libdevice.fmod(a, b),
        libdevice.erfinv(b / 8),
        libdevice.expm1(b),
        libdevice.log1p(tl.abs(a)),
        libdevice.atan2(a, b),
        libdevice.tanh(b),
        libdevice.rsqrt(tl.abs(a)),
        libdevice.nearbyint(a),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + row * 128 + i, results[row])


@pytest.mark.parametrize("dtype", [F32, F64])
def test_libdevice_is_right_on_its_slow_paths(dtype):
    """Large angles are reduced in local memory, and in float64 by a call that only some lanes make."""
    x = (torch.randn(128, dtype=F64) * 10.0 ** torch.randint(-3, 30, (128,))).to(dtype)
    y, out = torch.rand(128, dtype=dtype) * 12 - 6, torch.zeros(13, 128, dtype=dtype)
    ptx = run_on_h100(library_calls, 1, x, y, out)
    assert not unsupported_lines(ptx) and (dtype == F32 or "call" in ptx)
    a, b = x.double(), y.double()
    exact = (
        a.sin(),
        a.cos(),
        a.tan(),
        b.lgamma(),
        a.abs().pow(b),
        a.fmod(b),
        (b / 8).erfinv(),
        b.expm1(),
        a.abs().log1p(),
        a.atan2(b),
        b.tanh(),
        a.abs().rsqrt(),
        a.round(),
    )
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(out, torch.stack(exact).to(dtype), rtol=tolerance, atol=tolerance)


@triton.jit
def gather(table, positions, out):
    i = tl.arange(0, 128)
    position = tl.load(positions + i)
    tl.device_assert(position < 10, "index out of bounds: position < 10")
    tl.store(out + i, tl.load(table + position))


def test_an_assertion_fails_with_its_message():
    table, positions, out = torch.randn(10), torch.randint(10, (128,)), torch.zeros(128)
    run_on_h100(gather, 1, table, positions, out, debug=True)
    assert torch.equal(out, table[positions])
    positions[77] = 10
    with pytest.raises(
        Fault, match=r"test_instructions.py:\d+: Assertion `index out of bounds: position < 10`"
    ):
        run_on_h100(gather, 1, table, positions, out, debug=True)


@triton.jit
def column_sums(x, out):
    i = tl.arange(0, 1024)
    tl.atomic_add(out + i, tl.load(x + tl.program_id(0) * 1024 + i), sem="relaxed")


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64, torch.int64])
def test_atomic_additions_of_vectors(dtype):
    x, out = torch.randint(-9, 9, (5, 1024)).to(dtype), torch.zeros(1024, dtype=dtype)
    run_on_h100(column_sums, 5, x, out)
    assert torch.equal(out, x.sum(0))


@triton.jit
def colliding_atomics(x, tickets, totals):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    value, same = tl.load(x + i), tl.zeros((128,), tl.int32)
    tl.store(tickets + i, tl.atomic_add(totals + same, 1))
    tl.atomic_min(totals + 1 + same, value)
    tl.atomic_max(totals + 2 + same, value)
    tl.atomic_or(totals + 3 + same, value & 0x55)
    tl.atomic_cas(totals + 4, tl.program_id(0), tl.program_id(0) + 1)


def test_atomics_on_one_address_take_turns_and_do_not_race():
    x = torch.randint(-999, 999, (256,), dtype=torch.int32)
    tickets, totals = torch.zeros_like(x), torch.zeros(5, dtype=torch.int32)
    run_on_h100(colliding_atomics, 2, x, tickets, totals, outputs=2)
    assert sorted(tickets.tolist()) == list(range(256))
    assert totals.tolist() == [256, x.min(), x.max(), 0x55, 2]


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def split_scan(x, flags, out):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(x + i)
    before = triton_helpers.exclusive_scan_decoupled_lookback(
        flags, tl.sum(values), tl.program_id(0), add, tl.uint32, tl.uint64
    )
    tl.store(out + i, tl.cumsum(values) + tl.where(tl.program_id(0) > 0, before, 0))


def test_a_scan_whose_blocks_wait_for_earlier_ones():
    x, flags, out = (
        torch.randint(-9, 9, (2048,)).float(),
        torch.zeros(8, dtype=torch.uint64),
        torch.zeros(2048),
    )
    run_on_h100(split_scan, 8, x, flags, out, outputs=2)
    assert torch.equal(out, x.cumsum(0))


@triton.jit
def sort(x, out):
    i = tl.arange(0, 256)
    tl.store(out + i, tl.sort(tl.load(x + i)))


def test_sort():
    x, out = torch.randn(256), torch.zeros(256)
    run_on_h100(sort, 1, x, out)
    assert torch.equal(out, x.sort().values)


@triton.jit
def philox(zeros, out):
    zero = tl.load(zeros + tl.arange(0, 1))
    words = tl.philox(0, zero, zero, zero, zero)
    for i in tl.static_range(4):
        tl.store(out + i + tl.arange(0, 1), words[i])


def test_philox_gives_its_known_answer():
    out = torch.zeros(4, dtype=torch.uint32)
    run_on_h100(philox, 1, torch.zeros(1, dtype=torch.uint32), out)
    assert out.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@triton.jit
def normal(seed, out):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.randn(tl.load(seed), i))


def test_random_numbers_are_normal():
    out = torch.zeros(16384)
    run_on_h100(normal, 16, torch.tensor([2**40 + 7]), out)
    assert abs(out.mean()) < 0.03 and abs(out.std() - 1) < 0.03
