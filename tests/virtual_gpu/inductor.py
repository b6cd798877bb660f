"""Watch Inductor's graphs and kernels, and spare it the tuning that only a real clock could decide."""

import torch
from torch._inductor import config
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.virtual_gpu import kernels
from tests.virtual_gpu.recording import RECORDER

COMPILED_CONFIGS = slice(1)
"""Of each of Inductor's kernels. A GPU compiles all of them, to time them."""


def install():
    _watch_graphs()
    _watch_kernels()
    _skip_tuning()


def _watch_graphs():
    guards, call = torch._C._dynamo.guards, CompiledFxGraph.__call__
    allocate = guards._empty_strided_cuda

    def call_recorded(graph, inputs):
        with RECORDER.in_graph(backward=bool(graph.fx_kwargs.get("is_backward"))):
            return call(graph, inputs)

    CompiledFxGraph.__call__ = call_recorded
    guards._empty_strided_cuda = lambda *layout: RECORDER.allocated(allocate(*layout))


def _watch_kernels():
    run = CachingAutotuner.run

    def run_with_tensors(autotuner, *args, **kwargs):
        reads, writes = [], []
        for name, argument in zip(autotuner.fn.arg_names, args, strict=False):
            if isinstance(argument, torch.Tensor):
                is_written = "out_ptr" in name or name in autotuner.mutated_arg_names
                (writes if is_written else reads).append(argument)
        with kernels.launching(reads, writes):
            return run(autotuner, *args, **kwargs)

    CachingAutotuner.run = run_with_tensors


def _skip_tuning():
    """Each of Inductor's kernels is compiled for its first config alone, and whatever is timed runs once."""
    initialise = CachingAutotuner.__init__

    def with_one_config(autotuner, *args, **kwargs):
        initialise(autotuner, *args, **kwargs)
        autotuner.configs = autotuner.configs[COMPILED_CONFIGS]

    def run_once(function, *args, **kwargs):
        function()
        return 1000.0  # Milliseconds, as between any two events.

    CachingAutotuner.__init__ = with_one_config
    CachingAutotuner.coordinate_descent_tuning = lambda autotuner, launcher, *args, **kwargs: launcher
    config.dynamic_scale_rblock = False
    benchmarker.benchmark_gpu = run_once
