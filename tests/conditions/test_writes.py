"""What the backward pass computes again must come from the tensors as the forward pass read them."""

import pytest
import torch
import torch.nn.functional as F

from tests.conditions.running import kinds, labels, run
from tests.support.harness import F32, assert_accurate, randn, weight
from tests.virtual_gpu import gpu

pytestmark = pytest.mark.virtual_gpu


def gathered(dtype):
    inputs = randn(100, 32, dtype=dtype), torch.arange(0, 48, 3).cuda(), weight(32, 32, F32).to(dtype)
    return lambda bank, rows, w: (bank[rows] @ w).tanh(), inputs


def unpacked(dtype):
    codes = torch.randint(-8, 8, (64, 32), dtype=torch.int8).cuda()
    inputs = codes, randn(64, 1, std=0.1).to(dtype), randn(16, 32).to(dtype)
    return lambda codes, scale, x: F.linear(x, codes.to(x.dtype) * scale), inputs


def head(dtype):
    inputs = randn(512, std=3).to(dtype), labels(8, 512), randn(512, 32, std=0.2).to(dtype), randn(8, 32)
    loss = lambda b, y, w, h: F.cross_entropy(F.linear(h, w, b), y, reduction="none")  # noqa: E731
    return loss, (*inputs[:3], inputs[3].to(dtype))


def reinterpreted(dtype):
    fn, (codes, *others) = unpacked(dtype)
    return lambda codes, *others: fn(codes.view(torch.int8), *others), (codes.view(torch.uint8), *others)


def in_windows(dtype):
    fn, inputs = gathered(dtype)
    return lambda bank, *others: fn(bank.view(-1).unfold(0, 32, 16), *others), inputs


def written_first(dtype):
    fn, inputs = gathered(dtype)

    def step(bank, rows, w):
        bank[rows[:4]] = 1.5
        return fn(bank, rows, w)

    return step, inputs


def scrambled(tensor):
    tensor.copy_(tensor.flip(0))


READ_AGAIN = [(gathered, 0), (gathered, 1), (unpacked, 0), (head, 0)]
READ_AGAIN += [(reinterpreted, 0), (in_windows, 0), (written_first, 0)]
"""A program whose last input learns, and an input that eager's backward pass does not read."""


@pytest.mark.parametrize(("program", "written"), READ_AGAIN)
def test_a_write_in_the_graph(program, written):
    def build():
        fn, inputs = program(F32)

        def then_written(*inputs):
            result = fn(*inputs)
            scrambled(inputs[written])
            return result

        return then_written, (*inputs[:-1], inputs[-1].requires_grad_())

    assert "matmul" in kinds(run(build, chunk_loss=True))


@pytest.mark.parametrize(("program", "written"), READ_AGAIN)
def test_a_write_between_the_call_and_its_backward_pass(program, written):
    def gradient(compiler, dtype):
        torch.manual_seed(0)
        fn, inputs = program(F32)
        inputs = [each.to(dtype) if each.is_floating_point() else each for each in inputs]
        result = compiler(fn)(*inputs[:-1], inputs[-1].requires_grad_())
        scrambled(inputs[written])
        return torch.autograd.grad(result.sum(), inputs[-1])

    options = {"claim": "all", "chunk_loss": True}
    with gpu.recording() as recorded:
        got = gradient(lambda fn: torch.compile(fn, backend="inductor_ext", options=options), F32)
    assert "matmul" in kinds(recorded)
    assert_accurate(got, gradient(lambda fn: fn, F32), gradient(lambda fn: fn, torch.float64))


def test_rows_written_back_to_their_bank():
    def build():
        def step(bank, rows, w):
            out = (bank[rows] @ w).tanh()
            bank[rows] = out.detach()
            return out

        _, (bank, rows, w) = gathered(F32)
        return step, (bank, rows, w.requires_grad_())

    assert "matmul" in kinds(run(build))


def test_a_packed_weight_is_still_not_saved_wide():
    fn, (codes, scale, x) = unpacked(F32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch.compile(fn, backend="inductor_ext", options={"claim": "all"})(codes, scale, x.requires_grad_())
    assert 0 < sum(each.nbytes for each in saved) < 2 * codes.nbytes
