"""What a GPU shows and the simulator cannot. Without one, these run on the virtual GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from tests.support.harness import assert_accurate, compiled, in_float64, launches, randn, weight
from tests.virtual_gpu import gpu

pytestmark = [pytest.mark.gpu, pytest.mark.numerical]

ON_HARDWARE = torch.cuda.is_available() and not gpu.target_here()


def layer(x, w, b, skip):
    return F.gelu(x @ w + b) + skip


def inputs(m, n, k):
    return randn(m, k), weight(k, n), randn(n), randn(m, n)


def assert_layer_accurate(got, args):
    assert_accurate(got, layer(*args), in_float64(layer, args))


@pytest.mark.skipif(not ON_HARDWARE, reason="these would take the virtual GPU minutes")
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (2047, 3073, 4095), (2048, 50257, 768)])
def test_large_shapes(m, n, k):
    args = inputs(m, n, k)
    with launches() as seen:
        got = compiled(layer)(*args)
    assert [spec.region.kind for spec in seen].count("matmul") == 1
    assert_layer_accurate(got, args)


def test_a_cuda_graph_replays_our_kernel_on_new_inputs():
    fn, counts = torch.compile(layer, backend="inductor_ext", mode="reduce-overhead"), []
    counters.clear()
    for _ in range(5):
        args = inputs(128, 256, 256)
        torch.compiler.cudagraph_mark_step_begin()
        with launches() as seen:
            got = fn(*args).clone()
        counts.append(len(seen))
        assert_layer_accurate(got, args)
    assert not counters["inductor"]["cudagraph_skips"]
    assert counts[0] > 0
    assert counts[-1] == 0, "a replay does not pass through Python"


def test_a_launch_waits_its_turn_on_a_side_stream():
    fn, args = compiled(layer), inputs(128, 256, 256)
    x, *rest = args
    late = torch.full_like(x, torch.nan)
    fn(late, *rest)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), launches() as seen:
        torch.cuda._sleep(10**8)  # On any other stream the kernel would run now, and read NaN.
        late.copy_(x)
        got = fn(late, *rest)
    torch.cuda.synchronize()
    assert seen
    assert_layer_accurate(got, args)


def test_backward_launches_from_autograds_thread():
    def gradients(fn, seed, *args):
        leaves = [arg.detach().requires_grad_() for arg in args]
        return torch.autograd.grad(fn(*leaves), leaves, seed)

    args = (randn(500, 264), *inputs(500, 264, 136))
    with launches() as seen:
        got = gradients(compiled(layer), *args)
    assert [spec.region.kind for spec in seen].count("matmul") == 3
    assert_accurate(got, gradients(layer, *args), in_float64(gradients, (layer, *args)))
