"""Time a cold compile, and our pass within it, on the virtual GPU. No GPU is needed."""

import argparse
import contextlib
import dataclasses
import tempfile
import time
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_ext import explain
from inductor_ext.cli import llama
from inductor_ext.inductor import graph_pass
from inductor_ext.kernel import Kernel
from tests.virtual_gpu import gpu

_TOKENS = 128


def _model(layers, device):
    config = dataclasses.replace(llama.SIZES["135m"], layers=layers, vocabulary=1024)
    return llama.build(config, device), torch.zeros(1, _TOKENS, dtype=torch.int64, device=device)


class _Compiled(Exception):
    """Raised by the first launch, since only the compile is timed."""


def _cold_seconds(backend, layers):
    """Each of Inductor's kernels is compiled in one configuration, and none is timed.

    This is the time by the clock, since a process's CPU time leaves out Inductor's pool of workers.
    """
    model, tokens = _model(layers, "cuda")
    began = time.perf_counter()
    with (
        mock.patch.object(CachingAutotuner, "run", side_effect=_Compiled),
        mock.patch.object(Kernel, "__call__", side_effect=_Compiled),
        contextlib.suppress(_Compiled),
    ):
        torch.compile(model, backend=backend)(tokens)
    return time.perf_counter() - began


def _planning(layers):
    """The seconds that claiming takes, how many matmuls and reductions it starts from, and its launches."""
    spent, claim = [], graph_pass.plan

    def timed(*args):
        began = time.process_time()
        declined = claim(*args)
        spent.append(time.process_time() - began)
        return declined

    model, tokens = _model(layers, "meta")
    with mock.patch.object(graph_pass, "plan", timed):
        report = explain(model, (tokens,))
    return sum(spent), 9 * layers + 2, len(report.kernels)


def _in_fresh_process(function, *args):
    with (
        tempfile.TemporaryDirectory() as cache,
        gpu.fresh_process(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache) as process,
    ):
        return process.call(function, *args)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--layers", type=int, nargs="*", default=[3, 30, 300], help="for the pass alone")
    parser.add_argument("--cold-layers", type=int, default=30, help="for the whole compile")
    arguments = parser.parse_args()
    print(f"LLaMA at the 135M size and {_TOKENS} tokens. Times are in seconds, and planning's are of CPU.")
    for layers in arguments.layers:
        seconds, regions, launches = _in_fresh_process(_planning, layers)
        each = (
            f"{1e3 * seconds / regions:.1f} ms a matmul or norm, {1e3 * seconds / launches:.1f} ms a launch"
        )
        print(f"planning {layers} layers: {seconds:.2f}, which is {each}", flush=True)
    theirs, ours = (
        _in_fresh_process(_cold_seconds, x, arguments.cold_layers) for x in ("inductor", "inductor_ext")
    )
    print(f"cold compile: {ours:.1f}, against Inductor's {theirs:.1f}, a ratio of {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
