"""Compile a Triton kernel with no driver, and pack its arguments as Triton's launcher would."""

import struct

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from inductor_ext.runtime.overlap import flat_memory
from tests.virtual_gpu.emulator.launch import Buffer, Launch, run

_NO_SCRATCH = bytes(16)
"""Every kernel ends with the addresses of Triton's global scratch and of its profiler's."""
_KEPT_ALIVE = []
"""A launch holds only its tensors' addresses, and a caller may pass temporaries."""


def prepared(kernel, arch, blocks, *args, outputs=1, debug=False, **constants):
    """The PTX and the launch. `args` are tensors and descriptors, of which the last are the outputs."""
    _KEPT_ALIVE.append(args)
    types = [*map(mangle_type, args), *["constexpr"] * len(constants)]
    aligned = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(args) if isinstance(x, torch.Tensor)}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), {"debug": debug, "enable_fp_fusion": True})
    metadata = compiled.metadata
    layouts = iter(metadata.tensordesc_meta or ())
    arguments, buffers = b"", []
    for position, each in enumerate(args):
        is_described = isinstance(each, TensorDescriptor)
        tensor = each.base if is_described else each
        arguments += _described(each, next(layouts)) if is_described else struct.pack("Q", each.data_ptr())
        buffers.append(Buffer(tensor.data_ptr(), flat_memory(tensor).nbytes, position >= len(args) - outputs))
    launch = Launch((blocks,), 32 * metadata.num_warps, metadata.shared, arguments + _NO_SCRATCH, buffers)
    return compiled.asm["ptx"], launch


def run_on_h100(kernel, blocks, *args, **keywords):
    """Returns the PTX, which has to run with no hazard."""
    ptx, launch = prepared(kernel, 90, blocks, *args, **keywords)
    assert not run(ptx, launch).hazards
    return ptx


def _described(descriptor, layout):
    """The tensor map, as core/tma.cpp reads it, and then the shape and the strides."""
    shape, strides = descriptor.shape, descriptor.strides
    words = [descriptor.base.data_ptr(), 0, TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]], layout["swizzle"]]
    for extent, box, stride in reversed(list(zip(shape, layout["block_size"], strides, strict=True))):
        words += [extent, box, stride * layout["elem_size"]]
    words += [0] * (16 - len(words))
    return struct.pack(f"<16Q{len(shape)}i{len(shape)}q", *words, *shape, *strides)
