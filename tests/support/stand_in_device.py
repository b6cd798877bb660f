"""The patches that make Inductor believe in an H100. They last as long as the process."""

import contextlib
import functools
import itertools
from dataclasses import replace
from unittest import mock

import torch
import torch.utils._triton
from torch._inductor import compile_fx, config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_ext.inductor import backend, pretence
from inductor_ext.kernel import Kernel
from schedules.target import target_named
from tests.support.stand_in_kernels import interpret
from tests.support.stand_in_recording import RECORDER

GPU_NAME = "NVIDIA H100 80GB HBM3"
_FOR_GOOD = contextlib.ExitStack()


@functools.cache
def install():
    """`torch.cuda.is_available()` stays false, or Dynamo and autograd would reach for the real driver."""
    _describe_the_gpu()
    _compile_for_the_gpu()
    _run_on_the_cpu()


def _describe_the_gpu():
    _FOR_GOOD.enter_context(pretence.believing_in(replace(target_named("h100").chip, name=GPU_NAME)))
    triton_helpers.set_driver_to_gpu = lambda: None


def _compile_for_the_gpu():
    compile_graph, device_target = compile_fx._compile_fx_inner, backend.device_target

    def compile_as_cuda(module, inputs, **settings):
        inputs, constants = pretence.moved_to_cuda(module, inputs)
        compiled = compile_graph(module, inputs, **settings)
        wrapper = getattr(compiled, "current_callable", compiled)

        def recorded(arguments):
            arguments += constants
            with mock.patch.object(RECORDER, "backward", settings.get("is_backward", False)), RECORDER:
                return wrapper(arguments)

        compiled.current_callable = recorded
        return compiled

    compile_fx._compile_fx_inner = compile_as_cuda
    # The backend looks at Dynamo's graph, which is still on the CPU.
    backend.device_target = lambda device, options: device_target(pretence.CUDA, options)
    # Inductor's kernels are interpreted, so they need no binary.
    CachingAutotuner.precompile = lambda *args, **kwargs: None
    # A graph from the cache would come without the recorder.
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False


def _run_on_the_cpu():
    guards, call_ours, cuda_graphs = torch._C._dynamo.guards, Kernel.__call__, itertools.count()

    def run_ours(kernel, tensors, sizes):
        with RECORDER.kernel("ours", kernel.spec.name, kernel.spec):
            call_ours(kernel, tensors, sizes)

    def run_inductors(autotuner, *args, stream):
        with RECORDER.kernel("triton", autotuner.fn.__name__):
            interpret(autotuner, args)

    def cudagraphify(function, *args, **kwargs):
        return mock.patch.object(RECORDER, "cuda_graph", next(cuda_graphs))(function)

    Kernel.__call__ = run_ours
    CachingAutotuner.run = run_inductors
    compile_fx.cudagraphify = cudagraphify
    guards._empty_strided_cuda = lambda *layout: RECORDER.allocated(guards._empty_strided_cpu(*layout))
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch.cuda._DeviceGuard = lambda device: contextlib.nullcontext()
    torch.cuda.set_device = lambda device: None
