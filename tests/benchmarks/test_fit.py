import csv
import itertools
import shutil
import tomllib
from dataclasses import fields, replace

import pytest

from benchmarks import fit, records
from benchmarks.fitting import rewriting, timings
from inductor_ext.calibrate import regression
from inductor_ext.calibrate.timings import Timing
from schedules import Matmul, Tile, predict_us, reduction
from schedules.copy import Copy
from schedules.matmul import Epilogue
from schedules.target import Rates, target_named, targets_in
from schedules.times import streaming_us

H100 = target_named("h100")
CHANGED = {"launch_us": 1.2, "dram_share": 0.6, "load_latency_us": 0.9, "library_loop_us": 6}
UNLIMITED = {"streaming_speed_share": 100, "pointers_speed_share": 100}
TRUTH = regression.with_constants(H100, CHANGED | UNLIMITED)
TILES = (Tile(128, 128, 64, 3, 4), Tile(128, 128, 32, 4, 8), Tile(64, 64, 64, 2, 4), Tile(16, 32, 128, 5, 2))


def synthetic():
    """What the sweep would record on a machine that obeys the model."""
    for m, n, k in itertools.product((16, 256, 2048, 8192), (64, 1024, 4096), (64, 1024, 16384)):
        problem = Matmul(m, n, k, b_strides=(1, k))
        yield from (Timing(problem, tile, predict_us(problem, tile, TRUTH)) for tile in (*TILES, None))
    for rows in (1, 64, 4096):
        yield Timing(Copy(rows, 4096, rows << 14), None, streaming_us(rows << 14, TRUTH))


def write_sweep(folder, rows, measured=True, device="NVIDIA H100 80GB HBM3"):
    for row in rows:
        context = {"measured": measured, "environment": {"device": device}}
        records.append(folder / records.CALIBRATION, timings.to_record(row) | context)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "TARGETS", shutil.copytree(fit.TARGETS, tmp_path / "targets"))
    return fit.TARGETS


def test_every_constant_is_fitted_stated_or_read_off_the_fastest_timings():
    stated = {"dram_gb_per_s"}
    read_off = {"sustained_share", "library_lead_share", "tma_speed_share", "ring_speed_share", *UNLIMITED}
    read_off |= {"chained_launch_us", "nested_speed_share"}
    fitted = {*regression.LEVEL_PRIORS, *regression.RATIO_PRIORS}
    assert {field.name for field in fields(Rates)} == stated | read_off | fitted


def test_the_fit_runs_the_shipped_model():
    rows = list(synthetic())
    assert regression.Predictor(rows, H100)(TRUTH.rates) == pytest.approx([row.us for row in rows])


def test_the_command_recovers_the_constants_and_rewrites_the_file(tmp_path, files, capsys):
    write_sweep(tmp_path, synthetic())
    before = tomllib.loads((files / "h100.toml").read_text())
    assert fit.main([str(tmp_path), "--write"]) == 0

    text = (files / "h100.toml").read_text()
    after = tomllib.loads(text)
    assert {name: after["fitted"][name] for name in CHANGED} == pytest.approx(CHANGED, rel=0.12)
    assert after | {"fitted": {}} == before | {"fitted": {}}
    # No timing here converts an operand or was taken alone.
    assert all(after["fitted"][name] == before["fitted"][name] for name in ("convert_ns", "timer_us"))
    assert targets_in(files)["h100"].rates.launch_us == after["fitted"]["launch_us"]
    assert "H100 80GB HBM3" in text
    assert "autoheuristic-datasets" in text
    held_out_row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("16-bit"))
    assert float(held_out_row.split()[2].rstrip("%")) > 99


def test_a_target_that_borrowed_gets_a_table_of_its_own(files):
    rewriting.rewrite(files / "rtx4090.toml", {"dram_share": 0.7}, ["a superseded run"])
    rewriting.rewrite(files / "rtx4090.toml", {"dram_share": 0.5}, ["a test"])
    text = (files / "rtx4090.toml").read_text()
    table = tomllib.loads(text)
    assert "superseded" not in text
    assert (table["borrows"], table["fitted"]) == ("a100", {"dram_share": 0.5})


def test_timings_of_single_launches_leave_the_level_alone():
    rows = [replace(row, us=row.us + 4, alone=True) for row in synthetic() if isinstance(row.problem, Matmul)]
    constants = regression.fit(rows, H100)
    assert constants.keys() <= regression.RATIO_PRIORS.keys()
    assert constants["timer_us"] + H100.rates.launch_us == pytest.approx(4 + CHANGED["launch_us"], rel=0.1)
    assert constants["table_slowdown"] > 1.2


def test_a_calibration_replaces_the_guessed_speed_limits():
    rows = []
    for side in (2048, 4096, 8192):
        for m, share in ((4096, 0.97), (8, 1.05)):
            problem = Matmul(m, side, side, b_strides=(1, side))
            us = predict_us(problem, None, H100)
            rows += [Timing(problem, None, us), Timing(problem, TILES[0], us / share)]
            rows.append(Timing(problem, TILES[2], 2 * us))
    constants = regression.fit(rows, H100)
    assert (constants["pointers_speed_share"], constants["streaming_speed_share"]) == (0.97, 1.05)


def test_the_librarys_recordings_are_read_without_other_gpus_and_dtypes(tmp_path):
    lines = [
        "gpu,dtype,m,n,k,us",
        "h100,bfloat16,1,32,64,2.5",
        "h100,fp8,1,32,64,3",
        "l40s,bfloat16,1,32,64,2",
    ]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    [(name, [row])] = timings.read([tmp_path / "table.csv"]).items()
    expected = Matmul(1, 32, 64, "bfloat16", "bfloat16", (64, 1), (1, 64))
    assert (name, row.problem, row.choice, row.us, row.alone) == ("h100", expected, None, 2.5, False)


def test_the_split_is_by_the_weights_shape():
    problems = [Matmul(16, n, k) for n, k in itertools.product(range(128, 4096, 128), repeat=2)]
    held = [timings.held_out(problem) for problem in problems]
    assert 0.2 < sum(held) / len(held) < 0.3
    assert held == [
        timings.held_out(replace(each, m=99, b_dtype="int8", a_strides=(1, 8))) for each in problems
    ]


def test_the_score_is_the_share_of_the_best_speed():
    problem, good, bad = Matmul(4096, 4096, 4096), TILES[0], TILES[3]
    rows = [Timing(problem, good, 400), Timing(problem, bad, 200), Timing(problem, None, 250)]
    assert fit.scores(rows, H100).splitlines()[1].split()[:5] == ["16-bit", "1", "50.0%", "50.0%", "80.0%"]


def test_the_sweeps_file_reads_back(tmp_path):
    rows = reduction.Reduction(64, 4096)
    written = [
        Timing(Matmul(8, 8, 8, b_strides=(1, 8), epilogue=Epilogue(2), vector_bytes=(16, 4)), TILES[0], 3),
        Timing(rows, reduction.deduce(rows, H100), 4),
        Timing(Copy(2, 3, 24), None, 5),
    ]
    write_sweep(tmp_path, written)
    assert [replace(each, source="") for each in timings.read([tmp_path])["h100"]] == written


def test_a_table_is_read_without_its_failures(tmp_path):
    header = "gpu,m,n,k,a_dtype,b_dtype,tf32,a_stride_m,a_stride_k,b_stride_k,b_stride_n,impl"
    problem = ["a100", 1, 2, 3, "float32", "float32", 1, 3, 1, 1, 3]
    with (tmp_path / "table.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(
            [
                [*header.split(","), "block_m", "block_n", "block_k", "num_stages", "num_warps", "ms"],
                [*problem, "vendor", *[""] * 5, 0.5],
                [*problem, "triton", 16, 32, 64, 3, 2, 0.25],
                [*problem, "triton", 128, 128, 128, 5, 8, "inf"],
            ]
        )
    expected = Matmul(1, 2, 3, "float32", "float32", (3, 1), (1, 3), tf32=True)
    rows = [
        (row.problem, row.choice, row.us, row.alone) for row in timings.read([tmp_path / "table.csv"])["a100"]
    ]
    assert rows == [(expected, None, 500, True), (expected, Tile(16, 32, 64, 3, 2), 250, True)]


@pytest.mark.parametrize(
    ("sweep", "arguments", "message"),
    [
        (None, [], "there is no file"),
        ({"measured": False}, [], "comes from a rehearsal"),
        ({"device": "NVIDIA L4"}, [], "NVIDIA L4 has no file"),
        ({}, ["--target", "a100"], "no timings of a100"),
    ],
)
def test_bad_input_is_explained(tmp_path, capsys, sweep, arguments, message):
    if sweep is not None:
        write_sweep(tmp_path, itertools.islice(synthetic(), 2), **sweep)
    with pytest.raises(SystemExit, match="2"):
        fit.main([str(tmp_path), *arguments])
    assert message in capsys.readouterr().err
