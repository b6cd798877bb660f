"""What pytest-benchmark times: `pytest benchmarks`. The benchmarks of launches and kernels need a GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import parts
from benchmarks.cases.models import prefill
from inductor_ext import explain
from inductor_ext.cli.llama import SIZES
from inductor_ext.inductor import graph_pass
from inductor_ext.kernel import Kernel
from inductor_ext.measure.bench import STRICT
from inductor_ext.plan.passes import plan

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
CASES = [
    case
    for part in parts.PARTS.values()
    for case in part.cases
    if case.name in part.first and not case.trains
]


@pytest.mark.parametrize("layers", [3, 30])
def test_planning(layers, benchmark):
    """Of a LLaMA's prefill, with the caches that its first layer fills."""
    case, make_workspace = prefill("135m", 128, replace(SIZES["135m"], layers=layers)), graph_pass.Workspace

    def timed(*args):
        if not benchmark.stats:
            benchmark.pedantic(plan, setup=lambda: ((make_workspace(*args),), {}), rounds=5)
        return make_workspace(*args)

    with torch.device("meta"):
        model, inputs = case.function(), case.inputs()
    with mock.patch.object(graph_pass, "Workspace", timed):
        assert explain(model, inputs).kernels


@needs_a_gpu
def test_the_host_time_of_a_launch(benchmark):
    x, launch = torch.randn(16, 64, device="cuda"), Kernel.__call__
    with mock.patch.object(Kernel, "__call__", autospec=True, side_effect=launch) as launches:
        result = torch.compile(lambda x: x.softmax(-1), backend="inductor_ext", **STRICT)(x)
    benchmark(launch, *launches.call_args.args)
    torch.testing.assert_close(result, x.softmax(-1))


@needs_a_gpu
@pytest.mark.parametrize("backend", ["inductor", "inductor_ext"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, backend, benchmark):
    """By the host's clock, with the wait for the device. `python -m benchmarks` has the exact method."""
    torch._dynamo.reset()
    with torch.device("cuda"):
        function, inputs = case.function(), case.inputs()
    options = dict(case.options) if backend == "inductor_ext" else None
    compiled = torch.compile(function, backend=backend, options=options, **STRICT)

    @torch.no_grad()
    def call():
        result = compiled(*inputs)
        torch.cuda.synchronize()
        return result

    call()
    benchmark.group = case.name
    assert benchmark(call) is not None
