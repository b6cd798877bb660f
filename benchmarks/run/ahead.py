"""Compile a call without running it, so that many workers can do so while the GPU stays quiet."""

import contextlib
import time
from unittest import mock

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.benchmarking import benchmarker


class _Compiled(Exception):
    """Raised in place of running the graph. Dynamo keeps what it has compiled."""


def compile_call(fn, args, link):
    """Compile all that `fn(*args)` needs, its backward pass included. Returns the seconds that this took.

    Inductor times some choices while it compiles. Workers take turns for that, or it would choose badly.
    """
    benchmark = benchmarker.benchmark_gpu

    def in_turn(*args, **kwargs):
        with link.gpu_turn():
            return benchmark(*args, **kwargs)

    began = time.perf_counter() - link.queued_seconds
    with (
        mock.patch.object(benchmarker, "benchmark_gpu", in_turn),
        mock.patch.object(CompiledFxGraph, "__call__", _refuse),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        contextlib.suppress(_Compiled),
    ):
        fn(*args)
    return time.perf_counter() - link.queued_seconds - began


def _refuse(graph, inputs):
    raise _Compiled
