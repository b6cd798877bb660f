"""A stand-in H100: Inductor writes its CUDA wrapper, and the wrapper runs on CPU tensors.

    def mlp(width):                       # at module level, so that the other process can find it
        return (lambda x, w: (x @ w).relu()), (randn(8, width), weight(width, width))

    ours = stand_in.run(mlp, 64, options={"claim": "all"})
    stock = stand_in.run(mlp, 64, backend="inductor")
    ours.launches, ours.peak_bytes, ours.result, ours.eager

For anything else, `call` a function that compiles what it likes inside `recording()`.

Graphs move to the device after AOTAutograd. So decompositions, autocast and the choice of attention kernel
are the CPU's, and Inductor's `pad_mm`, which times on the device, never runs.
"""

import atexit
import contextlib
import functools
import tempfile
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext.kernel import Kernel
from tests.support import stand_in_device
from tests.support.harness import in_float64, waits_taken_on_trust
from tests.support.stand_in_device import GPU_NAME
from tests.support.stand_in_process import Process
from tests.support.stand_in_recording import RECORDER, recording

__all__ = ["GPU_NAME", "call", "counting_only", "on_device", "recording", "run"]


def call(function, *args, **kwargs):
    """Run a module-level function in the stand-in's process, which all tests share, and return its result."""
    try:
        return _process().call(on_device, function, args, kwargs)
    except BrokenProcessPool:
        _process.cache_clear()  # One crash must not fail every later test.
        raise


def run(build, *args, backend="inductor_ext", **settings):
    """The `Recording` of one compiled call.

    `build(*args)` gives `(fn, inputs)`, and `settings` go to `torch.compile`.
    If an input requires a gradient, the backward pass runs too, and the result is `(outputs, gradients)`.
    """
    return call(_run, build, args, backend, settings)


@contextlib.contextmanager
def counting_only():
    """Simulating kernels of this size is slow, and counting them does not need it."""

    def noted(kernel, tensors, sizes):
        RECORDER.kernel("ours", kernel.spec.name, kernel.spec)

    with (
        mock.patch.object(Kernel, "__call__", noted),
        mock.patch.object(stand_in_device, "interpret", lambda *args: None),
    ):
        yield


@functools.cache
def _process():
    cache = tempfile.TemporaryDirectory(prefix="stand_in_")
    atexit.register(cache.cleanup)
    return Process(cache.name)


def on_device(function, args, kwargs):
    stand_in_device.install()
    torch._dynamo.reset()
    torch.manual_seed(0)
    with waits_taken_on_trust():
        return function(*args, **kwargs)


def _run(build, args, backend, settings):
    def built():
        """Anew for each call, since a call may write to its inputs."""
        torch.manual_seed(0)
        return build(*args)

    fn, inputs = built()
    with recording() as recorded:
        recorded.result = _with_gradients(torch.compile(fn, backend=backend, **settings), *inputs)
    fn, inputs = built()
    recorded.eager = _with_gradients(fn, *inputs)
    fn, inputs = built()
    if isinstance(fn, torch.nn.Module):
        fn.double()
    recorded.exact = in_float64(functools.partial(_with_gradients, fn), inputs)
    return recorded


def _with_gradients(fn, *inputs):
    leaves = [each for each in tree_leaves(inputs) if isinstance(each, torch.Tensor) and each.requires_grad]
    with torch.set_grad_enabled(bool(leaves)):
        result = fn(*inputs)
    if leaves:
        outputs = [each for each in tree_leaves(result) if each.requires_grad]
        generator = torch.Generator().manual_seed(0)
        # Exact in every dtype, so that the float64 reference gets the same ones.
        seeds = [torch.randint(-4, 5, each.shape, generator=generator).to(each) / 4 for each in outputs]
        result = result, torch.autograd.grad(outputs, leaves, seeds)
    return tree_map_only(torch.Tensor, torch.Tensor.detach, result)
