import re
import shutil
from pathlib import Path

import pytest

import schedules
from schedules import Matmul, predict_us
from schedules.loading.files import TargetFileError
from schedules.planning import plan_ours
from schedules.target import target_named, targets, targets_in

SHIPPED = Path(schedules.__file__).parent / "targets"
RELEASED = Path(__file__).parent.parent / "data" / "targets-0.1.0"
UNCOMMENTED = re.sub(r"(?m)^#.*\n", "", (SHIPPED / "rtx4090.toml").read_text(encoding="utf-8"))
MINE = UNCOMMENTED.replace('"rtx4090"', '"mine"')


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SHIPPED, tmp_path / "targets")


def test_only_toml_files_are_read(folder):
    for name in (".DS_Store", "._h100.toml", ".#h100.toml", "h100.toml~", "h100.toml.bak"):
        (folder / name).write_bytes(b"\x00\xff")
    (folder / "old.toml").mkdir()
    assert targets_in(folder) == targets()


def test_a_file_from_a_windows_editor_loads(folder):
    (folder / "MINE.TOML").write_text(MINE, encoding="utf-8-sig", newline="\r\n")
    assert targets_in(folder)["mine"].rates == target_named("rtx4090").rates


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[rates]", "[rates]\nlaunch_us = -20", "rates.launch_us: should be greater than 0, not -20"),
        ("[rates]", "[rates]\nlaunch_us = nan", "rates.launch_us: should be a finite number"),
        ("[rates]", "[rates]\nstep_us = inf", "rates.step_us: should be a finite number"),
        ("[rates]", "[fitted]\ndram_share = 1.5\n[rates]", "fitted.dram_share: should be less than or equal"),
        ("[rates]", "[rates]\nlauch_us = 2", "rates.lauch_us: is not a known key; did you mean launch_us?"),
        ("[chip]", "[chip]\nlaunch_us = 2", "chip.launch_us: belongs in another table"),
        ("multiprocessors = 128", "multiprocessors = 0", "chip.multiprocessors: should be greater than 0"),
        ("multiprocessors = 128", 'multiprocessors = "128"', "chip.multiprocessors: should be a valid int"),
        ("multiprocessors = 128", "multiprocessors = true", "chip.multiprocessors: should be a valid int"),
        ("multiprocessors = 128", "", "chip.multiprocessors: is missing"),
        ("= 102400", "= 1024", "chip.shared_bytes_per_multiprocessor: should be at least"),
        ("= 65536", "= 64", "chip.registers_per_multiprocessor: should be greater than or equal to 32768"),
        ("warp_size = 32", "warp_size = 33", "chip.warp_size: should be 32 or 64"),
        ('"cuda"', '"metal"', "chip.backend: should be 'cuda' or 'hip'"),
        ('"89"', '"sm_89"', "chip.arch: should be an architecture of cuda"),
        ("tflops = 165", "tflops = 0", "instructions[0].tflops: should be greater than 0"),
        ("[16, 8, 8]", "[16, 8]", "instructions[1].shape[2]: is missing"),
        ('"tf32"', '"fp19"', "instructions[1].dtypes: should list some of"),
        ("dram_gb_per_s = 1008", "dram_gb_per_s = 1.008", "rates.dram_gb_per_s: should be greater than or"),
        ("= 101376", "= 99", "chip.shared_bytes_per_block: should be greater than or equal to 16384"),
        ('"mma.sync"', '"wgma"', "instructions[0].name: should be 'fma', 'mma.sync', 'wgmma'"),
        ("[chip]", "[chip", "is not valid TOML"),
        ('borrows = "a100"', "", "rates.launch_us: is missing"),
        ('borrows = "a100"', 'borrows = "a101"', "borrows: unknown target 'a101'"),
        ('borrows = "a100"', 'borrows = "mine"', "borrows: goes in a circle, mine -> mine"),
        ('"mine"', '"h100"', "chip.name: 'h100' is also the name in h100.toml"),
    ],
)
def test_an_error_names_the_file_and_the_key(folder, old, new, message):
    assert old in MINE
    (folder / "mine.toml").write_text(MINE.replace(old, new))
    with pytest.raises(TargetFileError) as error:
        targets_in(folder)
    assert f"mine.toml: {message}" in str(error.value)


def test_another_encoding_is_named(folder):
    (folder / "mine.toml").write_text(MINE, encoding="utf-16")
    with pytest.raises(TargetFileError, match=r"mine\.toml: is not UTF-8"):
        targets_in(folder)


def test_a_shipped_file_is_checked_once_it_is_edited(folder):
    file = folder / "h200.toml"
    file.write_text(file.read_text().replace("multiprocessors = 132", "multiprocessors = 0"))
    with pytest.raises(TargetFileError, match=r"h200\.toml: chip\.multiprocessors"):
        targets_in(folder)


@pytest.mark.parametrize("name", ["h100", "a100", "b200"])
def test_a_file_written_for_the_last_release_still_loads(folder, name):
    text = (RELEASED / f"{name}.toml").read_text()
    (folder / "mine.toml").write_text(text.replace(f'name = "{name}"', 'name = "mine"'))
    mine = targets_in(folder)["mine"]
    for rows in (1, 4096):
        problem = Matmul(rows, 4096, 4096, b_strides=(1, 4096))
        library_us = predict_us(problem, None, mine)
        assert library_us == pytest.approx(predict_us(problem, None, name), rel=0.3)
        assert library_us / plan_ours(problem, mine).predicted_us <= (0.9 if rows >= 512 else 1)


def test_an_old_file_keeps_its_own_constants_and_needs_no_other():
    rates = targets_in(RELEASED)["h100"].rates
    assert (rates.dram_share, rates.library_start_us, rates.library_loop_us) == (0.8121, 1.953, 0)
