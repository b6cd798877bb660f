"""The virtual GPU as tests use it. docs/testing.md says what it shows.

    @pytest.mark.virtual_gpu              # the test runs in a process that has it; or .virtual_gpu("a100")
    def test_one_launch():
        def mlp(width):
            return (lambda x, w: (x @ w).relu()), (randn(8, width), weight(width, width))

        ours, stock = gpu.run(mlp, 64, options={"claim": "all"}), gpu.run(mlp, 64, backend="inductor")
        ours.launches, ours.peak_bytes, ours.result, ours.eager, ours.exact

For anything else, compile what you like inside `recording()`. Outside pytest, `call` a function there.
"""

import atexit
import functools
import gc
import os
from concurrent.futures.process import BrokenProcessPool

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.harness import in_float64, waits_taken_on_trust
from tests.support.process import Process
from tests.virtual_gpu import environment
from tests.virtual_gpu.recording import counting_only, recording

__all__ = ["call", "call_on", "counting_only", "fresh_process", "recording", "run", "target_here"]


def target_here():
    """The target that this process has as its virtual GPU, if any."""
    return os.environ.get(environment.VARIABLE)


def call(function, *args, **kwargs):
    """Run a module-level function on this process's virtual GPU, or else on a virtual H100."""
    return call_on(target_here() or "h100", function, *args, **kwargs)


def call_on(target, function, *args, **kwargs):
    """One process for each target serves all calls. What comes back from it must hold no CUDA tensor."""
    if target == target_here():
        return _afresh(function, *args, **kwargs)
    try:
        return _shared_process(target).call(function, *args, **kwargs)
    except BrokenProcessPool:
        _shared_process.cache_clear()  # One crash must not fail every later test.
        raise


class _GpuProcess(Process):
    def call(self, function, *args, **kwargs):
        return super().call(_afresh, function, *args, **kwargs)


def fresh_process(target="h100", **variables):
    """A context manager with a `call` of its own, for work that changes a process for good."""
    return _GpuProcess(environment.variables(target) | variables)


_shared_process = functools.cache(fresh_process)


@functools.cache
def _prepare_process():
    torch.cuda.init()
    gc.freeze()  # Every CUDA graph's capture collects garbage, and would walk all of torch.
    atexit.register(gc.unfreeze)


def _afresh(function, *args, **kwargs):
    """No graph comes from Inductor's cache, since tests change the planner behind the back of its key."""
    _prepare_process()
    torch._dynamo.reset()
    torch.manual_seed(0)
    torch.cuda.synchronize()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        waits_taken_on_trust(),
    ):
        return function(*args, **kwargs)


def run(build, *args, backend="inductor_ext", calls=1, **settings):
    """The `Recording` of the last of `calls` compiled calls. A CUDA graph is replayed from the second on.

    `build(*args)` gives `(fn, inputs)`, and `settings` go to `torch.compile`.
    If an input requires a gradient, the backward pass runs too, and the result is `(outputs, gradients)`.
    """

    def built():
        """Anew for each call, since a call may write to its inputs."""
        torch.manual_seed(0)
        return build(*args)

    torch._dynamo.reset()
    compiled = torch.compile(built()[0], backend=backend, **settings)
    for _ in range(calls):
        _, inputs = built()
        torch.compiler.cudagraph_mark_step_begin()
        with recording() as recorded:
            recorded.result = _with_gradients(compiled, *inputs)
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
