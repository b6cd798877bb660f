"""The explicit nested reduction."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from tests.support.harness import check, languages, meta, randn


def statistics(x):
    return x.sum(-1), x.amax(-1), x.argmin(-1), (x > 3).any(-1), x.var(-1), x.logsumexp(-1)


def residual_and_norm(x):
    h = x + x.flip(0)
    return h, F.layer_norm(h, h.shape[-1:])


@pytest.mark.core
@pytest.mark.parametrize("target", ["h100", "a100"])
@pytest.mark.parametrize("fn", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (8192,)), statistics])
def test_all_of_a_rows_statistics_meet_at_one_barrier(fn, target):
    [kernel] = explain(fn, (meta(4096, 8192),), target=target, options={"gluon": True}).kernels
    before, after = re.split(r"\bbar(?:rier)?\.sync", kernel.assembly)
    assert kernel.language == "gluon"
    assert "shfl" in before.partition("st.shared")[0]
    assert "shfl" in after
    assert "st.shared" not in after
    assert kernel.spill_bytes == 0


@pytest.mark.numerical
@pytest.mark.usefixtures("unsplit")
@pytest.mark.parametrize("columns", [1025, 5000, 40_001])
@pytest.mark.parametrize("fn", [lambda x: x.softmax(-1), statistics, residual_and_norm])
def test_matches_eager(fn, columns):
    x = randn(4, columns)
    x[1, : columns // 2], x[2, -1] = -torch.inf, torch.nan
    with languages() as seen:
        check(fn, x, kinds=["reduction"], gluon=True)
    assert seen == ["gluon"]


@pytest.mark.parametrize(("target", "columns"), [("mi300x", 8192), ("h100", 64)])
def test_amd_and_rows_within_a_warp_stay_in_triton(target, columns):
    report = explain(lambda x: x.sum(-1), (meta(4096, columns),), target=target, options={"gluon": True})
    assert [kernel.language for kernel in report.kernels] == ["triton"]
