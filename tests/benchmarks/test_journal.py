from pathlib import Path
from unittest import mock

import pytest

from benchmarks import records
from benchmarks.run import journal
from benchmarks.run.journal import Journal
from benchmarks.summary import summary
from inductor_ext.measure.job import Job, Outcome


def job(name, part="aligned"):
    return Job(part, name, work=None)


def due_on_resuming(folder, earlier, jobs):
    for each, outcome in earlier.items():
        Journal(folder, resume=False, measured=True).note([each], outcome)
    return Journal(folder, resume=True, measured=True).due(jobs)


def test_resuming_leaves_out_what_is_settled_and_ends_with_what_went_wrong(tmp_path):
    earlier = {job(outcome.value): outcome for outcome in Outcome}
    due = due_on_resuming(tmp_path, earlier, [*earlier, job("new")])
    assert [each.name for each in due] == ["collected", "late", "new", "failed", "interrupted"]


def test_a_case_that_hung_is_not_repeated_beside_max_autotune(tmp_path):
    earlier = {job("good"): Outcome.PASSED, job("bad"): Outcome.HUNG}
    good, bad = job("good", "max-autotune"), job("bad", "max-autotune")
    assert due_on_resuming(tmp_path, earlier, [good, bad]) == [good]


def test_the_sanitiser_runs_a_test_that_passed_without_it(tmp_path):
    plain, sanitised = (job("tests/test_a.py::test_b", part) for part in ("numerics", "sanitiser"))
    assert due_on_resuming(tmp_path, {plain: Outcome.PASSED}, [plain, sanitised]) == [sanitised]
    assert "sanitiser" in summary(tmp_path).partition("Not run:")[2]


def test_a_run_that_does_not_resume_tries_everything(tmp_path):
    Journal(tmp_path, resume=False, measured=True).note([job("bad")], Outcome.CRASHED)
    assert Journal(tmp_path, resume=False, measured=True).due([job("bad")]) == [job("bad")]


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([], journal.RAN_NOTHING),
        (["collected", "skipped", "late"], journal.RAN_NOTHING),
        (["passed", "skipped"], journal.PASSED),
        (["passed", "late"], journal.UNFINISHED),
        (["passed", "hung"], journal.FAILED),
    ],
)
def test_only_a_part_that_ran_has_passed(outcomes, verdict):
    assert journal.verdict(outcomes) == verdict


def test_a_write_that_is_cut_short_leaves_the_file_whole(tmp_path):
    def cut_short(path, content):
        with path.open("wb") as stream:
            stream.write(content[:-3])
        raise KeyboardInterrupt

    file = tmp_path / records.CASES
    records.append(file, {"case": 1})
    with mock.patch.object(Path, "write_bytes", cut_short), pytest.raises(KeyboardInterrupt):
        records.append(file, {"case": 2})
    assert records.read(file) == [{"case": 1}]
