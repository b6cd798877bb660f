import os
import sys

import pytest

from benchmarks import records, runner
from benchmarks.__main__ import main


def test_a_part_that_hangs_is_killed():
    assert (
        runner.run_limited([sys.executable, "-c", "import signal; signal.pause()"], os.environ, 0.1) is None
    )


def test_tests_after_the_deadline_wait_for_a_resumed_run(tmp_path):
    tests = tmp_path / "test_two.py"
    tests.write_text("def test_good(): pass\ndef test_bad(): assert False\n")

    def run(*arguments):
        before = len(records.read(tmp_path / records.TESTS))
        passed = runner.run_pytest(
            [str(tests), f"--rootdir={tmp_path}", *arguments], tmp_path, rehearsal=True
        )
        lines = records.read(tmp_path / records.TESTS)[before:]
        return passed, list({line["test"]: line["outcome"] for line in lines}.values())

    assert run("--deadline=0") == (True, ["late", "late"])
    assert run("--resume") == (False, ["passed", "failed"])
    assert run("--resume") == (False, ["failed"])


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--rehearse", "--out", "anywhere"], "not allowed with"),
        (["--rehearse", "unalinged"], "there is no part"),
        (["--resume"], "--resume needs"),
        (["--summary", "nowhere"], "holds no run"),
    ],
)
def test_bad_arguments_are_explained(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err
