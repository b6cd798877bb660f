"""Folders of the first release still work. `first_release/` is its `--rehearse aligned calibration`."""

import shutil
from pathlib import Path

import pytest

from benchmarks import fit, records
from benchmarks.__main__ import main
from benchmarks.run import journal

CASE = "bias_relu-16x16x32-nt-float16"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("first_release"), tmp_path / "run")


def test_its_summary_has_the_case_and_the_parts(folder, capsys):
    assert main(["--summary", str(folder)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [CASE, "500000.0", "1.00", "1.00", "1.00", "1"] in rows
    assert ["aligned", "passed", "1", "passed"] in rows
    assert ["calibration", "passed", "1", "passed"] in rows


def test_resuming_repeats_nothing_that_passed(folder):
    before = records.read(folder / records.TESTS)
    assert main(["--rehearse", "aligned", "calibration", "--out", str(folder), "--resume"]) == 0
    assert records.read(folder / records.TESTS) == before


def test_a_case_that_took_its_process_down_is_still_to_run(folder):
    test = f"benchmarks/test_cases.py::test_case[{CASE}-eager-cuda-graph]"
    records.append(folder / records.TESTS, {"test": test, "outcome": "interrupted"})
    assert journal.read(folder)["aligned", CASE]["outcome"] == "interrupted"


def test_its_tests_do_not_count_for_the_sanitiser(folder):
    test = "tests/ir/test_warps.py::test_matches_eager"
    records.append(folder / records.TESTS, {"test": test, "outcome": "passed"})
    assert [part for part, name in journal.read(folder) if name == test] == ["numerics"]


def test_the_fit_reads_its_calibration(folder, tmp_path, capsys):
    as_if_measured = {"measured": True, "environment": {"device": "NVIDIA H100 80GB HBM3"}}
    lines = [line | as_if_measured for line in records.read(folder / records.CALIBRATION)]
    # The fit holds some shapes out, so it needs several.
    resized = [line | {"problem": line["problem"] | {"n": 16 * n}} for line in lines for n in range(1, 17)]
    records.append(tmp_path / records.CALIBRATION, *resized)
    assert fit.main([str(tmp_path)]) == 0
    assert "16-bit" in capsys.readouterr().out
