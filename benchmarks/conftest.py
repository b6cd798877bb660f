"""The suite's options. `python -m benchmarks` sets them, and loads the plugin that adds `--out`."""

import pytest
import torch

from benchmarks import records
from benchmarks.parts import CALIBRATION, PARTS, cases_of


def pytest_addoption(parser):
    parser.addoption("--part", action="append", choices=list(PARTS), help="by default, all of them")
    parser.addoption("--rehearse", action="store_true", help="tiny shapes in the simulator")


def pytest_configure(config):
    if not config.pluginmanager.hasplugin("benchmark"):
        config.addinivalue_line("markers", "benchmark: settings for pytest-benchmark, where it is installed")


def _cases(config, file):
    """The calibration has a test file of its own, and all other parts share one."""
    calibrates = file.name == "test_calibration.py"
    parts = [part for part in config.getoption("part") or PARTS if (part == CALIBRATION) == calibrates]
    return cases_of(parts, config.getoption("rehearse"))


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.match("test_*.py") and not _cases(config, collection_path) else None


def pytest_generate_tests(metafunc):
    config = metafunc.config
    rehearsal, out = config.getoption("rehearse"), config.getoption("out", None)
    if out is None or not (rehearsal or torch.cuda.is_available()):
        raise pytest.UsageError("run `python -m benchmarks` on a GPU, or `python -m benchmarks --rehearse`")
    if rehearsal and out.resolve().is_relative_to(records.RESULTS):
        raise pytest.UsageError(f"{records.RESULTS} is for runs on real hardware")
    cases = _cases(config, metafunc.definition.path)
    metafunc.parametrize("case", cases, ids=lambda case: case.name, scope="module")
