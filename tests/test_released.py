"""A program written against the README and docs of release 0.1.0. It may gain lines, but none may change."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
import schedules
from inductor_ext.errors import BuildWarning
from schedules import Matmul
from schedules.cost import estimate
from schedules.fitting import candidates, deduce
from schedules.target import target_named
from tests.support.harness import launches, meta

KERNEL_FIELDS = {
    *(
        "name",
        "kind",
        "language",
        "source",
        "source_line",
        "schedule",
        "grid",
        "predicted_us",
        "inductors_us",
    ),
    *("bound", "runners_up", "barriers", "shared_bytes", "registers", "spill_bytes"),
}


def test_the_readmes_report():
    layer = torch.nn.Sequential(torch.nn.Linear(768, 3072), torch.nn.GELU()).half()
    with torch.no_grad():
        report = inductor_ext.explain(layer, (torch.empty(512, 768).half(),), target="h100")
    kernel = report.kernels[0]
    assert f"def {kernel.name}(" in kernel.source
    assert kernel.name in str(report)
    assert kernel.name in report.to_html()
    assert all(hasattr(kernel, field) for field in (*KERNEL_FIELDS, "assembly"))
    assert isinstance(kernel.schedule.tile, schedules.Tile)
    data = json.loads(report.to_json())
    assert data["kernels"][0].keys() >= {*KERNEL_FIELDS, "operations", "moved_bytes"}
    assert data["declined"] == []


def test_a_decline():
    x = torch.empty(8, 8, dtype=torch.float64)
    [declined] = inductor_ext.explain(torch.mm, (x, x), kwargs=None, target="a100", options=None).declined
    assert (declined.op, bool(declined.reason), bool(declined.source_line)) == ("aten.mm.default", True, True)


def test_the_cost_model():
    problem = schedules.Matmul(4096, 4096, 4096, a_strides=(4096, 1), b_strides=(1, 4096))
    tile = schedules.Tile(block_m=128, block_n=256, block_k=64, stages=3, warps=8)
    assert (
        100 < schedules.predict_us(problem, None, "h100") < schedules.predict_us(problem, tile, "h100") < 400
    )

    h100, problem = target_named("h100"), Matmul(16, 4096, 4096, b_strides=(1, 4096))
    times = [estimate(problem, schedule.tile, h100).us for schedule in candidates(problem, h100)[:3]]
    assert times == sorted(times)
    assert deduce(problem, h100) == candidates(problem, h100)[0]
    assert estimate(problem, None, h100).bound == "memory"


def test_checking_a_kernel():
    x = torch.empty(1000, 1000, dtype=torch.float16, device="meta")
    [kernel] = inductor_ext.explain(torch.mm, (x, x), options={"gluon": True, "claim": "all"}).kernels
    inductor_ext.check(kernel)
    with pytest.raises(inductor_ext.SyncError):
        inductor_ext.check(kernel, kernel.source.replace("fence_async_shared()", "pass"))


def test_bisecting():
    warnings.simplefilter("error", BuildWarning)
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 64)).half()
    x = torch.randn(40, 64).half()
    with torch.no_grad(), launches() as seen:
        names = [kernel.name for kernel in inductor_ext.explain(model, (x,)).kernels]
        options = {"simulate": "h100", "verify": True, "skip": names[: len(names) // 2]}
        got = torch.compile(model, backend="inductor_ext", options=options)(x)
        torch.testing.assert_close(got, model(x), atol=2e-3, rtol=0)
    assert [spec.name for spec in seen] == names[len(names) // 2 :] != []


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [(lambda x: x.softmax(-1), [(4096, 64)]), (lambda x, w: F.gelu(x @ w), [(1000, 1000), (1000, 1000)])],
)
def test_a_name_from_the_report_skips_its_kernel(fn, shapes):
    args, options = [meta(*shape) for shape in shapes], {"claim": "all"}
    [name] = [kernel.name for kernel in inductor_ext.explain(fn, args, options=options).kernels]
    assert not inductor_ext.explain(fn, args, options=options | {"skip": name}).kernels
