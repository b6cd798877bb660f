"""The option of the pytest-benchmark suite in this folder."""

from pathlib import Path

import pytest

from benchmarks import records


def pytest_addoption(parser):
    parser.addoption("--out", type=Path, metavar="DIR", help="a folder that `python -m benchmarks` wrote")


def pytest_generate_tests(metafunc):
    folder = metafunc.config.getoption("out", None)
    if folder is None:
        raise pytest.UsageError("this suite plays back a run of `python -m benchmarks`: give its --out=DIR")
    latest = {record["case"]: record for record in records.read(folder / records.CASES)}
    timed = {
        f"{name}-{contender}": (record, contender)
        for name, record in latest.items()
        for contender, result in record["contenders"].items()
        if "failure" not in result
    }
    metafunc.parametrize(("record", "contender"), timed.values(), ids=list(timed))
