"""The patches that make Inductor believe in an H100. They last as long as the process."""

import contextlib
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

from inductor_ext.inductor import backend
from inductor_ext.kernel import Kernel
from tests.support.stand_in_kernels import interpret
from tests.support.stand_in_recording import RECORDER

GPU_NAME = "NVIDIA H100 80GB HBM3"
_CUDA = torch.device("cuda", 0)
_PROPERTIES = SimpleNamespace(
    name=GPU_NAME,
    gcnArchName=GPU_NAME,
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


@functools.cache
def install():
    """`torch.cuda.is_available()` stays false, or Dynamo and autograd would reach for the real driver."""
    _describe_the_gpu()
    _compile_for_the_gpu()
    _run_on_the_cpu()


def _describe_the_gpu():
    def properties(device=None):
        return _PROPERTIES

    torch.cuda.get_device_properties = properties
    torch.cuda.current_device = lambda: 0
    CudaInterface.get_device_properties = staticmethod(properties)
    CudaInterface.Worker.get_device_properties = staticmethod(properties)
    CudaInterface.is_available = staticmethod(lambda: True)
    CudaInterface.is_bf16_supported = staticmethod(lambda *args, **kwargs: True)
    CudaInterface.device_count = staticmethod(lambda: 1)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: 0,
        )
    )
    triton_helpers.set_driver_to_gpu = lambda: None
    torch.utils._triton.has_triton.cache_clear()


def _compile_for_the_gpu():
    compile_graph, device_target = compile_fx._compile_fx_inner, backend.device_target

    def compile_as_cuda(module, inputs, **settings):
        constants = _lift_constants(module)
        fake_mode = torch._guards.detect_fake_mode(inputs)
        inputs = _move_to_cuda(module, [*inputs, *(fake_mode.from_tensor(each) for each in constants)])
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
    backend.device_target = lambda device, options: device_target(_CUDA, options)
    # Inductor's kernels are interpreted, so they need no binary.
    CachingAutotuner.precompile = lambda *args, **kwargs: None
    # A graph from the cache would come without the recorder.
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False


def _lift_constants(module):
    """Turn constant tensors into trailing inputs, since a real tensor cannot be relabelled."""
    graph, constants = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        value = torch.fx.graph_module._get_attr(module, node.target)
        if isinstance(value, torch.Tensor):
            with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
                lifted = graph.placeholder(f"constant_{len(constants)}")
            node.replace_all_uses_with(lifted, propagate_meta=True)
            graph.erase_node(node)
            constants.append(value)
    return constants


def _move_to_cuda(module, inputs):
    """Relabel a graph's fake tensors and device arguments in place. Returns the inputs, relabelled."""
    moved = {}

    def move(value):
        if isinstance(value, torch.device):
            return _CUDA
        if not isinstance(value, FakeTensor):
            return value
        if value not in moved:
            with in_kernel_invocation_manager(value.fake_mode):
                meta = value.detach()
            moved[value] = FakeTensor(value.fake_mode, meta, _CUDA)
        return moved[value]

    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            for node in each.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), move)
                for key in node.meta.keys() & {"val", "eager_input_vals"}:
                    node.meta[key] = tree_map(move, node.meta[key])
            each.recompile()
    return [move(each) for each in inputs]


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
