import pytest

from benchmarks import records
from benchmarks.summary import summary


def record(name, tag, ours_us, device="a GPU", measured=True, accurate=True, **fields):
    def result(us):
        return {mode: {"us": us} for mode in records.MODES} | {"peak_bytes": 1, "compile_seconds": 1.0}

    contenders = {rival: result(100.0) for rival in ("eager", "inductor", "max-autotune")}
    contenders["ours"] = result(ours_us) | {"accurate": accurate, "our_launches": {"matmul": 1}}
    about = {"case": name, "tags": [tag], "environment": {"device": device}, "measured": measured, "at": ""}
    return about | {"contenders": contenders} | fields


@pytest.fixture
def scores(tmp_path):
    """For each device: a target's geometric mean, worst score and verdict, with CUDA graphs."""

    def read(target, *cases):
        for case in cases:
            records.append(tmp_path / records.CASES, case)
        rows = [line for line in summary(tmp_path).splitlines() if line.startswith(target)]
        cells = [
            [cell.strip() for cell in row.split("  ") if cell] for row in rows if records.CUDA_GRAPH in row
        ]
        return [(row[4], row[5], row[7]) for row in cells]

    return read


def test_a_target_is_judged_by_the_geometric_mean_or_by_the_worst_case(scores):
    def cases(tag):
        return record(f"fast {tag}", tag, 100 / 4.5), record(f"slow {tag}", tag, 200.0)

    assert scores("unaligned", *cases("unaligned")) == [("1.50", "0.50", "met")]
    assert scores("aligned", *cases("aligned")) == [("1.50", "0.50", "missed")]


def test_bandwidth_is_a_share_of_the_measured_copy(scores):
    case = record("softmax", "on-chip", 100.0, moved_bytes=240e6, copy_gb_per_s=3000.0)
    assert scores("rows on chip", case) == [("0.80", "0.80", "missed")]


@pytest.mark.parametrize(("flaw", "verdict"), [("accurate", "INACCURATE"), ("measured", "not measured")])
def test_wrong_results_and_rehearsals_meet_no_target(scores, flaw, verdict):
    assert scores("unaligned", record("a", "unaligned", 50.0, **{flaw: False})) == [("2.00", "2.00", verdict)]


def test_devices_stay_apart_and_the_later_record_stands(scores):
    cases = [record("a", "unaligned", us, device) for us, device in ((1.0, "x"), (50.0, "x"), (100.0, "y"))]
    assert scores("unaligned", *cases) == [("2.00", "2.00", "met"), ("1.00", "1.00", "missed")]


def test_a_case_that_we_failed_to_compile_keeps_its_targets_from_being_met(scores):
    broken = record("b", "unaligned", 1.0)
    broken["contenders"]["ours"] = {"failure": "a traceback"}
    assert scores("unaligned", record("a", "unaligned", 50.0), broken) == [("2.00", "2.00", "FAILED")]


def test_a_case_without_max_autotune_is_left_out_of_that_target_alone(scores):
    quick = record("quick", "unaligned", 25.0)
    del quick["contenders"]["max-autotune"]
    cases = quick, record("full", "unaligned", 100.0)
    assert scores("default options, over max-autotune", *cases) == [("1.00", "1.00", "met")]
    assert scores("unaligned") == [("2.00", "1.00", "met")]


def test_the_calibration_compares_tma_with_pointers_and_dependent_launches_with_plain_ones(tmp_path):
    for problem, schedule, tma, dependent, us in [
        ("large", "library", False, False, 1),
        ("large", "a tile", False, False, 130),
        ("large", "a better tile", False, False, 110),
        ("large", "a tile", True, False, 100),
        ("small", "a tile", False, False, 6),
        ("small", "a tile", False, True, 4),
    ]:
        line = {
            "problem": problem,
            "schedule": schedule,
            "strategy": "tma" * tma,
            "dependent": dependent,
            "us": us,
        }
        records.append(tmp_path / records.CALIBRATION, line | {"measured": True})
    assert "TMA's speed over pointers': 1.10 over 1 kernels" in summary(tmp_path)
    assert "Dependent launch's speed over a plain one's: 1.50 over 1 kernels" in summary(tmp_path)
