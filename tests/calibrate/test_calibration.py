"""`inductor-ext calibrate` from end to end, on a stand-in with planted rates and a planted wrong kernel."""

import contextlib
import io
import json

import pytest
import torch
import torch.nn.functional as F

from benchmarks.run.rehearsal import FORMS
from inductor_ext import explain
from inductor_ext.calibrate.calibration import Agenda
from inductor_ext.calibrate.cases import CASES
from inductor_ext.cli import calibrate
from inductor_ext.cli.main import main
from inductor_ext.measure.programs import softmax
from inductor_ext.runtime import profile
from schedules.target import target_named
from tests.calibrate import planted
from tests.support.harness import compiled, launches, meta, randn

SIZES = (
    *("plain-64x64x64", "plain-256x256x256", "plain-1024x1024x1024", "plain-2048x2048x2048"),
    *("plain-4096x4096x4096", "plain-16x4096x4096", "plain-1x14336x4096", "plain-4x1536x576"),
    *("softmax-64x256", "softmax-2048x1024", "row_sum-16384x4096", "row_sum-64x256"),
)


def run(path, **agenda):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setenv(profile.VARIABLE, str(path))
        status = calibrate.run(target_named("h100"), planted.Planted(), Agenda(1, 3600, **agenda))
    return status, output.getvalue()


@pytest.mark.slow
def test_it_recovers_the_rates_bars_the_wrong_kernel_and_changes_the_next_compile(tmp_path, monkeypatch):
    def decisions():
        bare = explain(F.linear, (meta(64, 4096), meta(4096, 4096)))
        with launches() as seen:
            torch._dynamo.reset()
            compiled(softmax)(randn(8, 256))
        return bare, len(seen)

    before, launched_before = decisions()
    cases = [case.name for case in CASES if any(size in case.name for size in SIZES)]
    status, output = run(path := tmp_path / "new" / "profile.json", forms=FORMS, cases=cases)
    saved = json.loads(path.read_text())
    assert (status, saved["format"]) == (1, 1)
    assert f"{planted.WRONG_FORM}: FAILED, and will not be used (reduction_softmax_" in output
    assert saved["forms"]["mma-sync"]["outcome"] == "passed"
    assert {name: saved["constants"][name] for name in planted.RATES} == pytest.approx(
        planted.RATES, rel=0.05
    ), output
    assert saved["constants"]["ring_speed_share"] > saved["constants"]["tma_speed_share"]
    assert saved["trusted"] == [], "the ring won, but its forms were not checked"

    monkeypatch.setenv(profile.VARIABLE, str(path))
    after, launched_after = decisions()
    assert (launched_before, launched_after) == (1, 0)
    assert (before.calibrated, len(before.kernels)) == (False, 0)
    assert (after.calibrated, len(after.declined)) == (True, 0)


def test_a_place_that_cannot_be_written_is_found_out_first(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(calibrate.BadInput, match="cannot write"):
        run(tmp_path / "file" / "profile.json")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_gpu_it_says_so_in_one_line(capsys):
    assert main(["calibrate"]) == 2
    assert (
        capsys.readouterr().err == "inductor-ext: error: calibrate measures on a GPU, and torch finds none\n"
    )
