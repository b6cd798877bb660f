"""Uses that a backend meets in other people's programs. Each works, or goes to Inductor with one message."""

import logging
import pkgutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.errors import BuildWarning
from inductor_ext.fx.translator import Translator
from inductor_ext.inductor import backend
from inductor_ext.kernel import Kernel
from inductor_ext.plan import passes
from inductor_ext.plan.growth.fusion import MOST_NODES
from inductor_ext.region import op
from inductor_ext.runtime import devices, launch
from schedules.target import target_named
from tests.support.harness import (
    F32,
    OPTIONS,
    assert_accurate,
    check,
    compiled,
    in_float64,
    launches,
    meta,
    randn,
    weight,
)
from tests.support.process import Process, without_a_gpu
from tests.virtual_gpu import gpu


def layer(x, w):
    return (x @ w).relu()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo refuses a call while another thread traces")
def test_threads_compile_and_call_at_once():
    functions = [layer, lambda x, w: (x @ w).tanh(), lambda x, w: x.softmax(-1)]
    shared, start = compiled(lambda x, w: (x @ w).abs()), threading.Barrier(len(functions))

    def work(fn, args):
        start.wait()
        own = compiled(fn)
        return [(own(*args), shared(*args)) for _ in range(3)]

    inputs = [(randn(24, 40), weight(40, 32)) for _ in functions]
    with launches() as seen, ThreadPoolExecutor(len(functions)) as pool:
        results = list(pool.map(work, functions, inputs))
    assert len(seen) == 18
    for fn, args, calls in zip(functions, inputs, results, strict=True):
        both = lambda x, w, fn=fn: (fn(x, w), (x @ w).abs())  # noqa: E731
        for got in calls:
            assert_accurate(got, both(*args), in_float64(both, args))


def test_a_batch_above_65535_lies_along_the_grids_first_dimension():
    args = meta(70000, 16, 32), meta(70000, 32, 16)
    [kernel] = inductor_ext.explain(layer, args, options=OPTIONS).kernels
    assert kernel.grid == (70000, 1, 1)
    assert "program_id(0)" in kernel.source


@pytest.mark.gpu
def test_a_batch_above_65535():
    check(layer, randn(70000, 16, 32), randn(70000, 32, 16))


@pytest.mark.parametrize("fn", [layer, lambda x, w: x.softmax(-1)], ids=["matmul", "reduction"])
def test_only_tensors_above_two_to_the_31_elements_get_wide_indices(fn):
    def is_wide(rows):
        [kernel] = inductor_ext.explain(fn, (meta(rows, 4096), meta(4096, 64)), options=OPTIONS).kernels
        return "tl.int64" in kernel.source

    assert is_wide(2**19 + 1)
    assert not is_wide(2**18)


def test_a_reduction_reads_beyond_two_to_the_31_elements():
    stride = 2**31 // 4 + 16
    x = randn(1).new_empty(5 * stride).as_strided((5, 32), (stride, 1)).copy_(randn(5, 32))
    check(lambda x: x.softmax(-1), x, kinds=["reduction"])


def test_a_kernel_is_loaded_for_its_tensors_device_and_launched_on_that_devices_stream():
    with launches() as specs:
        compiled(layer)(randn(24, 40), weight(40, 32))
    kernel = Kernel(op.dumps(specs[0]))
    with mock.patch.object(launch, "_loaded") as loaded, mock.patch.object(launch, "driver") as driver:
        driver.active.get_current_stream = "stream of {}".format
        for device in (1, 0, 0, 1):
            kernel([mock.Mock(get_device=lambda device=device: device, data_ptr=lambda: 256)] * 3, ())
    assert [call.args[2] for call in loaded.call_args_list] == [1, 0]
    streams = [call.args[3] for call in loaded.return_value.run.call_args_list]
    assert streams == ["stream of 1", "stream of 0", "stream of 0", "stream of 1"]


def checkpointed():
    def block(x, w):
        return F.gelu(F.layer_norm(x, x.shape[-1:]) @ w) @ w.t()

    def fn(x, w):
        return checkpoint(block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False)

    return fn, (randn(24, 32, dtype=F32).requires_grad_(), weight(32, 48, F32).requires_grad_())


@pytest.mark.virtual_gpu
def test_activation_checkpointing():
    run = gpu.run(checkpointed, options={"claim": "all"})
    assert_accurate(run.result, run.eager, run.exact)
    assert not [x for x in run.launches if x.kind == "extern"]
    products = [len(x.spec.region.dots) for x in run.launches if x.spec and x.backward]
    assert sum(products) == 10  # Two for each of the four in the forward pass, and two that are repeated.


@torch.library.custom_op("hard_use::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


@torch.library.custom_op("hard_use::negate_", mutates_args=["x"])
def negate_(x: torch.Tensor) -> None:
    x.neg_()


def test_custom_ops_between_our_kernels():
    def fn(x, w):
        hidden = halved(layer(x, w))
        before = hidden @ w
        negate_(hidden)
        return before, hidden @ w

    check(fn, randn(24, 32), weight(32, 32), kinds=["matmul"] * 3)


@triton.jit
def add_one(pointer, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(pointer + offsets, tl.load(pointer + offsets, offsets < count) + 1, offsets < count)


@pytest.mark.virtual_gpu
def test_the_users_own_triton_kernel_between_ours():
    def fn(x, w):
        hidden = layer(x, w)
        before = hidden @ w
        add_one[(triton.cdiv(hidden.numel(), 128),)](hidden, hidden.numel(), 128)
        return before, hidden @ w

    def expected(x, w):
        return layer(x, w) @ w, (layer(x, w) + 1) @ w

    args = randn(24, 32), weight(32, 32)
    with gpu.recording() as run:
        got = torch.compile(fn, backend="inductor_ext", options={"claim": "all"}, fullgraph=True)(*args)
    kinds = [x.kind for x in run.launches]
    assert set(kinds) == {"ours", "triton"}
    assert kinds.count("ours") == 3
    assert_accurate(got, expected(*args), in_float64(expected, args))


def test_a_gpu_that_is_too_old_is_inductors(caplog):
    t4 = replace(target_named("a100").chip, name="Tesla T4", arch="75")
    backend._say_once.cache_clear()
    with (
        torch._subclasses.FakeTensorMode(),
        mock.patch.object(devices, "chip_of", return_value=t4),
        caplog.at_level(logging.WARNING, "inductor_ext"),
    ):
        graph, x = torch.fx.symbolic_trace(layer), torch.empty(2, 2, device="cuda")
        assert not any(backend._has_a_target(graph, [x], backend.Options(), {}) for _ in range(2))
    assert caplog.text.count("Tesla T4 is sm_75, and the kernels need sm_80") == 1


def compile_without(module, name):
    """A name is gone, and this package is loaded anew."""
    for loaded in [each for each in sys.modules if each.startswith("inductor_ext")]:
        del sys.modules[loaded]
    delattr(sys.modules[module], name)
    with mock.patch("torch._dynamo.register_backend"):  # A bare checkout has registered its name already.
        import inductor_ext.inductor.backend as fresh

    x, results = torch.randn(8, 8), []
    with mock.patch.object(fresh.log, "warning") as warning:
        for fn in (torch.mm, lambda x, y: x @ y):
            results.append(torch.compile(fn, backend=fresh.backend, options=OPTIONS)(x, x))
    return [call.args[1] for call in warning.call_args_list], results, x @ x


@pytest.mark.core
def test_a_torch_whose_insides_have_moved(tmp_path):
    with Process(without_a_gpu(tmp_path)) as process:
        [message], results, expected = process.call(compile_without, "torch._inductor.ir", "MutationOutput")
    assert "lacks something" in message
    assert "MutationOutput" in message
    torch.testing.assert_close(results, [expected] * 2)


@pytest.mark.core
@pytest.mark.parametrize(
    ("owner", "gone", "named"),
    [
        ("torch._inductor.codegen.wrapper:PythonWrapperCodegen", "codegen_inplace_reuse", None),
        ("triton.backends.nvidia.driver:CudaDriver", "__init__", "launcher_cls"),
        ("triton.backends.nvidia.driver:CudaLauncher", "__init__", "signature"),
    ],
)
def test_what_reuse_and_the_launcher_need_is_checked_before_compiling(
    owner, gone, named, monkeypatch, caplog
):
    assert "post_grad_custom_pre_pass" in inductor_ext.inductor_config()
    monkeypatch.delattr(pkgutil.resolve_name(owner), gone)
    with caplog.at_level(logging.WARNING, "inductor_ext"):
        assert inductor_ext.inductor_config() == {}
    assert f"has no {named or gone}" in caplog.text


def test_a_fault_in_planning_leaves_the_whole_graph_to_inductor(uncached):
    x = randn(16, 16, dtype=F32)
    with (
        mock.patch.object(passes, "PASSES", [*passes.PASSES, mock.Mock(side_effect=AttributeError("moved"))]),
        pytest.warns(BuildWarning, match="moved"),
        launches() as seen,
    ):
        torch.testing.assert_close(compiled(layer, claim="faster")(x, x), layer(x, x))
    assert not seen


@pytest.mark.core
def test_planning_a_chain_does_not_grow_with_its_length():
    def chain(x, w, length):
        x = x @ w
        for _ in range(length):
            x = x.sin()
        return x.sum(-1)

    def evaluations(length):
        spy = mock.patch.object(Translator, "_evaluate", autospec=True, side_effect=Translator._evaluate)
        with spy as evaluate:
            report = inductor_ext.explain(chain, (meta(32, 32), meta(32, 32), length), options=OPTIONS)
        assert [kernel.kind for kernel in report.kernels] == ["matmul", "reduction"]
        assert all(kernel.source.count("libdevice.sin") < MOST_NODES for kernel in report.kernels)
        return evaluate.call_count

    assert evaluations(2 * MOST_NODES) == evaluations(4 * MOST_NODES)
