"""Plain Triton kernels come out right, and each one that is damaged is caught."""

import re
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.virtual_gpu.emulator.launch import Fault, Unsupported, run
from tests.virtual_gpu.emulator.tests.offline import prepared

F16, BF16, F32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


@triton.jit
def add(x, y, out, N: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, tl.load(x + i, i < N) + tl.load(y + i, i < N), i < N)


@triton.jit
def softmax(x, out, N: tl.constexpr):
    i = tl.arange(0, 1024)
    row = tl.load(x + tl.program_id(0) * N + i, i < N, other=-float("inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * N + i, e / tl.sum(e), i < N)


@triton.jit
def matmul(a, b, out, K: tl.constexpr, STEP: tl.constexpr, B_K: tl.constexpr, B_N: tl.constexpr):
    m, n, k = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, STEP)
    total = tl.zeros((64, 64), out.dtype.element_ty)
    for first in range(0, K, STEP):
        left = tl.load(a + m[:, None] * K + first + k[None, :])
        right = tl.load(b + (first + k[:, None]) * B_K + n[None, :] * B_N)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(out + m[:, None] * 64 + n[None, :], total)


@triton.jit
def described_matmul(a, b, out, K: tl.constexpr):
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, K, 64):
        total = tl.dot(a.load([tl.program_id(0) * 64, first]), b.load([first, 0]), total)
    out.store([tl.program_id(0) * 64, 0], total)


def small_integers(*shape, dtype):
    """Their products are exact in every format."""
    return torch.randint(-4, 5, shape).to(dtype)


def matmul_case(arch, dtype=F16, step=64, k_major=True):
    """A case is the PTX, the launch, and a function that tells whether the output is right."""
    a, b = small_integers(128, 512, dtype=dtype), small_integers(512, 64, dtype=dtype)
    b = b.t().contiguous().t() if k_major else b
    out = torch.zeros(128, 64, dtype={torch.int8: torch.int32, torch.float64: dtype}.get(dtype, F32))
    ptx, launch = prepared(matmul, arch, 2, a, b, out, K=512, STEP=step, B_K=b.stride(0), B_N=b.stride(1))
    return ptx, launch, lambda: torch.equal(out.float(), a.float() @ b.float())


def described_case(arch):
    a, b, out = small_integers(100, 488, dtype=F16), small_integers(488, 56, dtype=F16), torch.zeros(100, 56)
    descriptors = (TensorDescriptor.from_tensor(each, [64, 64]) for each in (a, b, out))
    ptx, launch = prepared(described_matmul, arch, 2, *descriptors, K=488)
    return ptx, launch, lambda: torch.equal(out, a.float() @ b.float())


def softmax_case(arch):
    x, out = torch.randn(3, 1000), torch.zeros(3, 1000)
    return *prepared(softmax, arch, 3, x, out, N=1000), lambda: torch.allclose(out, x.softmax(1), 1e-5, 0)


def add_case(arch):
    x, y, out = torch.randn(3, 1000).bfloat16()[:, :999].unbind()
    return *prepared(add, arch, 4, x, y, out, N=999), lambda: torch.equal(out, x + y)


@pytest.mark.parametrize(
    "case",
    [
        (add_case, 80),
        (softmax_case, 80),
        (matmul_case, 80),
        (matmul_case, 80, BF16, 32, False),
        (matmul_case, 80, torch.int8),
        (matmul_case, 80, torch.float64, 16),
        (matmul_case, 89, FP8),
        (matmul_case, 90),
        (matmul_case, 90, F16, 16),
        (matmul_case, 90, BF16, 32, False),
        (matmul_case, 90, F32, 32),
        (matmul_case, 90, FP8),
        (described_case, 90),
        (matmul_case, 100),
        (matmul_case, 100, BF16, 32, False),
        (matmul_case, 100, FP8),
        (described_case, 100),
        (matmul_case, 120, FP8),
    ],
    ids=lambda case: "-".join(map(str, (case[0].__name__, *case[1:]))),
)
def test_a_sound_kernel_is_right(case):
    ptx, launch, is_right = case[0](*case[1:])
    assert not run(ptx, launch).hazards
    assert is_right()


@pytest.mark.parametrize(
    "case, pattern, replacement, symptom",
    [
        ((softmax_case, 80), r"bar\.sync\s+0;", "", "race"),
        ((matmul_case, 80), r"bar\.sync\s+0;", "", "race"),
        ((matmul_case, 80), r"cp\.async\.wait_group\s+2", "cp.async.wait_group 3", "race: read after write"),
        ((matmul_case, 80), r"x4\.shared", "x4.trans.shared", "wrong"),
        ((matmul_case, 90), r"(wgmma\.wait_group\S*) 1", r"\1 2", "race: write after read"),
        ((matmul_case, 90), r"wgmma\.wait_group\S* 0;", "", "accumulator is used"),
        ((described_case, 90), r"mbarrier\.try_wait\S* (\w+),.*", r"mov.pred \1, 1;", "more arrivals"),
        ((described_case, 90), r"(mbarrier\.init.*), 1;", r"\1, 2;", "deadlock"),
        ((described_case, 90), r"fence\.proxy\.async\S*", "", "no proxy fence: read after write"),
        ((described_case, 90), r"cp\.async\.bulk\.wait_group.*", "", "exit while a bulk store"),
        ((matmul_case, 100), r"mbarrier\.try_wait\S* (\w+),.*", r"mov.pred \1, 1;", "race"),
        ((add_case, 80), r"999;", "1000;", "out of bounds"),
    ],
)
def test_a_damaged_kernel_is_caught(case, pattern, replacement, symptom):
    ptx, launch, is_right = case[0](*case[1:])
    damaged, count = re.subn(pattern, replacement, ptx)
    assert count
    try:
        symptoms = [each.kind for each in run(damaged, launch).findings] + ["wrong"] * (not is_right())
    except Fault as fault:
        symptoms = [str(fault)]
    assert any(symptom in each for each in symptoms), symptoms


def test_too_little_shared_memory_is_caught():
    ptx, launch, _ = matmul_case(90)
    with pytest.raises(Fault, match="shared memory out of bounds"):
        run(ptx, replace(launch, shared_bytes=launch.shared_bytes - 16))


@triton.jit
def doubled(x, out, REVERSED: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(out + i, 2 * tl.load(x + (127 - i if REVERSED else i)))


def test_an_output_may_be_its_own_input():
    x = torch.arange(128.0)
    assert not run(*prepared(doubled, 90, 1, x, x, REVERSED=False)).findings
    assert torch.equal(x, 2 * torch.arange(128.0))


def test_a_store_over_another_warps_input_is_caught():
    x = torch.arange(128.0)
    outcome = run(*prepared(doubled, 90, 1, x, x, REVERSED=True))
    assert "race: read after write" in [each.kind for each in outcome.hazards]


def test_a_store_to_an_input_is_caught():
    with pytest.raises(Fault, match="store outside every output"):
        run(*prepared(doubled, 90, 1, torch.ones(128), torch.ones(128), outputs=0, REVERSED=False))


def test_a_dependent_kernel_that_does_not_wait_is_caught():
    ptx, launch, _ = add_case(80)
    hazards = run(ptx, replace(launch, dependent=True)).hazards
    assert {each.kind for each in hazards} == {"global access or exit before griddepcontrol.wait"}


def test_tensor_memory_that_is_allocated_ahead_of_the_wait_is_caught():
    ptx, launch, _ = matmul_case(100)
    waits_late = re.sub(r"(.*tcgen05\.alloc.*)", r"\1\ngriddepcontrol.wait;", ptx)
    hazards = run(waits_late, replace(launch, dependent=True)).hazards
    assert [each.kind for each in hazards] == ["tensor memory allocated before griddepcontrol.wait"]


@triton.jit
def all_to_one(out):
    lanes = tl.arange(0, 128)
    tl.store(out + lanes // 32, lanes)


def test_lanes_that_disagree_on_what_to_store_are_caught():
    outcome = run(*prepared(all_to_one, 90, 1, torch.zeros(4, dtype=torch.int32)))
    assert [each.kind for each in outcome.hazards] == ["lanes store different values to one address"]


def test_an_unknown_instruction_is_never_skipped():
    ptx, launch, _ = softmax_case(80)
    with pytest.raises(Unsupported, match="modifier sideways"):
        run(ptx.replace("ex2.approx", "ex2.sideways.approx"), launch)
