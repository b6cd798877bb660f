import re

import pytest

from benchmarks import records
from benchmarks.__main__ import main
from benchmarks.run import journal

MATMUL = "calibrate-plain-16x16x64-nt-float16"


def test_the_rehearsal_survives_a_planted_crash_and_a_planted_hang(tmp_path, capsys):
    run = ["--rehearse", "forms", "calibration", "--workers", "1", "--out", str(tmp_path)]
    assert main([*run, "--plant-crash", "mma-sync", "--plant-hang", "row-in-a-warp"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"^crashed: forms: mma-sync, in matmul_bias_relu_\w{8}$", printed, re.MULTILINE)
    assert re.search(r"^hung: forms: row-in-a-warp, in reduction_softmax_\w{8}$", printed, re.MULTILINE)
    assert journal.read(tmp_path)["calibration", MATMUL]["outcome"] == "passed"
    assert {file.name for file in tmp_path.iterdir()} == {records.TESTS, records.CALIBRATION}

    before = records.read(tmp_path / records.TESTS)
    assert main([*run, "--resume"]) == 1
    assert records.read(tmp_path / records.TESTS) == before


def test_a_run_with_no_time_has_not_passed_and_leaves_its_jobs_to_resume(tmp_path, capsys):
    assert main(["--rehearse", "--time-limit", "1", "--out", str(tmp_path)]) == 1
    assert "forms ran nothing" in capsys.readouterr().out
    assert {line["outcome"] for line in journal.read(tmp_path).values()} == {"late"}


def test_a_part_in_which_nothing_matches_has_not_passed(tmp_path, capsys):
    assert main(["--rehearse", "aligned", "-k", "no_such_case", "--out", str(tmp_path)]) == 1
    assert "aligned ran nothing" in capsys.readouterr().out


def test_a_rehearsal_stays_out_of_a_measured_runs_folder(tmp_path, capsys):
    records.append(tmp_path / records.CASES, {"measured": True})
    with pytest.raises(SystemExit, match="2"):
        main(["--rehearse", "--out", str(tmp_path)])
    assert "cannot share" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--rehearse", "--out", str(records.RESULTS / "mine")], "for runs on real hardware"),
        (["--rehearse", "unalinged"], "there is no part"),
        (["--rehearse", "-k", "a and"], "-k 'a and'"),
        (["--rehearse", "--time-limit", "0"], "positive numbers"),
        (["--rehearse", "--plant-hang", "wgmma"], "has no case 'wgmma'"),
        (["--plant-crash", "mma-sync"], "need --rehearse"),
        (["--resume"], "--resume needs"),
        (["--summary", "nowhere"], "holds no run"),
    ],
)
def test_bad_arguments_are_explained(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err
