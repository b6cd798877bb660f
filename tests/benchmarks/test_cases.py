"""Only a GPU runs the cases at full size, so their mistakes are looked for here."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.cases.models import half_padded
from benchmarks.parts import PARTS, cases_of
from benchmarks.targets import TARGETS
from inductor_ext import explain
from inductor_ext.measure import accuracy, programs

CASES = cases_of(PARTS, rehearsal=False)


@pytest.mark.parametrize("rehearsal", [False, True])
def test_names_are_unique(rehearsal):
    cases = cases_of(PARTS, rehearsal)
    assert len({case.name for case in cases}) == len(cases)


@pytest.mark.parametrize("part", [part for part in PARTS if part != "encoder"])
def test_every_case_runs_on_the_meta_device(part):
    for case in PARTS[part].cases:
        with torch.device("meta"):
            fn, args = case.function(), case.inputs()
        assert all(result.is_meta for result in tree_leaves(fn(*args)))


def test_the_encoders_local_layer_is_ours():
    """In eager it reads its mask's values, which the meta device does not have."""
    pytest.importorskip("transformers")
    case = half_padded(8, 2048, num_hidden_layers=2)
    with torch.device("meta"):
        report = explain(case.function(), case.inputs())
    assert [kernel.kind for kernel in report.kernels].count("attention") == 1


@pytest.mark.parametrize("fn", programs.INPUTS)
def test_every_reduction_is_one_graph_and_has_a_float64_reference(fn):
    args = programs.reduction(fn, 8, 64).inputs()
    traced = torch.compile(fn, backend="aot_eager", fullgraph=True)(*args)
    for got, exact in zip(tree_leaves(traced), tree_leaves(accuracy.in_float64(fn, args)), strict=True):
        assert exact.dtype == torch.float64
        assert (got - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_target_has_cases(target):
    assert any(
        target.covers({"tags": case.tags, "contenders": {"ours": {}, "max-autotune": {}, "tuned": {}}})
        for case in CASES
    )
