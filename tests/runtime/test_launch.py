"""Our launcher and Triton's own, side by side, as the CUDA driver sees them."""

import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools import tensor_descriptor

from inductor_ext.codegen import pipeline
from inductor_ext.kernel import Kernel
from inductor_ext.region import op
from inductor_ext.runtime import launch
from inductor_ext.runtime.toolchain import load_module
from inductor_ext.transforms.specialise import specialise
from tests.support.harness import F16, compiled

pytestmark = [pytest.mark.core, pytest.mark.virtual_gpu]

DEVICE = torch.device("cuda", 1)
"""Not the first, so that a launcher that forgets the index gets another stream."""


@dataclass(frozen=True)
class DriverLaunch:
    stream: int
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    dependent: bool
    arguments: bytes


def received(start, stream):
    """What the driver is given when `start()` makes one launch on a stream. The kernel is not run."""
    with torch.cuda.stream(stream), mock.patch("tests.virtual_gpu.streams.submit") as submit:
        start()
    [((launch, work), _)] = submit.call_args_list
    got = work.args[-1]
    return DriverLaunch(launch.stream, got.grid, got.threads, got.shared_bytes, got.dependent, got.arguments)


def empty(*shape):
    return torch.empty(shape, dtype=F16, device=DEVICE)


def descriptor(tensor, block):
    return TensorDescriptor.from_tensor(
        tensor, block, gl.NVMMASharedLayout.get_default_for(block, gl.float16)
    )


class Matmul:
    """The call that Inductor's wrapper makes for a fused matmul, ready to repeat through either launcher."""

    def __init__(self, m, n, k, dynamic_rows=False, bias_offset=0, **options):
        x, w = empty(m, k), empty(k, n)
        if dynamic_rows:
            torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.reset()
        with mock.patch.object(Kernel, "__call__", autospec=True) as called:
            compiled(lambda x, w, b: (x @ w + b).relu(), **options)(x, w, empty(n))
        [((kernel, tensors, self.sizes), _)] = called.call_args_list
        self.kernel = Kernel(op.dumps(kernel.spec))
        bias = empty(n + bias_offset)[bias_offset:]
        self.tensors = [bias if tensor.shape == bias.shape else tensor for tensor in tensors]
        self.m, self.n, self.k = m, n, k
        self.stream = torch.cuda.Stream(DEVICE)

        aligned = [tensor.data_ptr() % 16 == 0 for tensor in self.tensors]
        variant = specialise(kernel.spec.region, self.sizes, aligned)
        self.built, self.scalars = (
            pipeline.build(kernel.spec, variant, self.sizes),
            variant.arguments(self.sizes),
        )

    def ours(self):
        """The second launch takes the shortcut."""
        first, second = (
            received(lambda: self.kernel(self.tensors, self.sizes), self.stream) for _ in range(2)
        )
        assert first == second
        return second

    def tritons(self):
        source, tile = self.built.source, self.built.schedule.tile
        grid = (triton.cdiv(self.m, tile.block_m) * triton.cdiv(self.n, tile.block_n),)
        kernel, arguments = load_module(source.text)[source.name], (*self.tensors, *self.scalars)
        arguments += (0,) * source.dependent
        if source.descriptors:
            x, w, _, out = self.tensors
            m, n, k = tile.block_m, tile.block_n, tile.block_k
            blocks = (x, [m, k]), (w, [k, n]), (out, [m, n // self.built.schedule.epilogue_slices])
            if source.language == "gluon":
                arguments += (*grid, triton.cdiv(self.k, k), *(descriptor(*each) for each in blocks))
            else:
                arguments += tuple(tensor_descriptor.TensorDescriptor.from_tensor(*each) for each in blocks)
            grid = (min(*grid, 132),)
        options = {
            "num_warps": source.warps,
            "num_stages": source.stages,
            "enable_fp_fusion": source.contracts,
            "launch_pdl": source.dependent,
        }
        return received(lambda: kernel[grid](*arguments, **options), self.stream)


def by_both(*shape, **settings):
    matmul = Matmul(*shape, **settings)
    return matmul.ours(), matmul.tritons(), [tensor.data_ptr() for tensor in matmul.tensors]


def test_passes_what_triton_passes():
    ours, tritons, addresses = by_both(200, 136, 64)
    assert ours == tritons
    assert ours.arguments.startswith(struct.pack("4Q", *addresses))


def test_passes_a_dynamic_size_after_the_pointers():
    ours, tritons, addresses = by_both(203, 136, 64, dynamic_rows=True)
    assert ours == tritons
    assert ours.arguments.startswith(struct.pack("4Qi", *addresses, 203))


def test_passes_a_pointer_that_was_aligned_when_traced_and_is_not_now():
    ours, tritons, addresses = by_both(200, 136, 64, bias_offset=1)
    assert ours == tritons
    assert any(address % 16 for address in addresses)


def test_opts_in_to_more_than_48_kib_of_shared_memory():
    ours, tritons, _ = by_both(2048, 2048, 1024)
    assert ours == tritons
    assert ours.shared_bytes > 48 << 10


@pytest.mark.parametrize("gluon", [False, True])
def test_passes_the_tma_descriptors_that_triton_builds(gluon):
    ours, tritons, addresses = by_both(4000, 4008, 1000, gluon=gluon)
    assert ours == tritons
    assert ours.arguments.count(struct.pack("Q", addresses[-1])) == 2


def test_descriptors_follow_their_tensors_and_are_encoded_once_for_each_place():
    matmul, seen = Matmul(4000, 4008, 1000), []
    outputs = matmul.tensors[-1], torch.empty_like(matmul.tensors[-1])
    with mock.patch.object(launch, "_encode", side_effect=launch._encode) as encode:
        for matmul.tensors[-1] in (*outputs, outputs[0]):
            seen.append((matmul.ours(), matmul.tritons()))
    assert all(ours == tritons for ours, tritons in seen)
    assert seen[0] == seen[2] != seen[1]
    assert encode.call_count == 2 * 3


def test_a_short_kernel_is_launched_as_a_dependent_one_unless_that_is_turned_off():
    on, off = (by_both(200, 136, 64, dependent_launch=flag) for flag in (True, False))
    assert (on[0], off[0]) == (on[1], off[1])
    assert (on[0].dependent, off[0].dependent) == (True, False)


# Each has a shape of its own, so that its first launch is also the one that loads the binary.
@pytest.mark.parametrize(
    ("first_in_thread", "second_in_thread", "m"),
    [(False, False, 72), (False, True, 80), (True, False, 88)],
    ids=["one_thread", "launched_from_a_fresh_thread", "loaded_from_a_fresh_thread"],
)
def test_each_launch_goes_to_the_current_stream(first_in_thread, second_in_thread, m):
    matmul = Matmul(m, 64, 64)
    for in_thread in (first_in_thread, second_in_thread):
        matmul.stream = torch.cuda.Stream(DEVICE)
        with ThreadPoolExecutor(1) as thread:
            ours = thread.submit(matmul.ours).result() if in_thread else matmul.ours()
        assert ours == matmul.tritons()
        assert ours.stream == matmul.stream.cuda_stream
