"""The calibration sweep: one test for each case, so that deadlines and `--resume` work as for any part."""

import contextlib

import pytest

from benchmarks import device, records
from benchmarks.calibration import calibrate
from benchmarks.rehearsal import stand_in_cuda

_BAR_WIDTH = 30


@pytest.fixture
def progress_bar(request, case, capsys):
    yield
    items = [item for item in request.session.items if item.path == request.path]
    done = items.index(request.node) + 1
    bar = "#" * (_BAR_WIDTH * done // len(items))
    with capsys.disabled():
        print(f"\r[{bar:{_BAR_WIDTH}}] {done}/{len(items)} {case.name:60}", end="", flush=True)


@pytest.mark.usefixtures("progress_bar")
def test_calibration(case, pytestconfig):
    rehearsal, file = pytestconfig.getoption("rehearse"), pytestconfig.getoption("out") / records.CALIBRATION
    timed = 0
    with stand_in_cuda() if rehearsal else contextlib.nullcontext():
        for record in calibrate(case, rehearsal):
            context = {"case": case.name, "measured": not rehearsal, "environment": device.environment()}
            records.append(file, record | context)
            timed += 1
    if not timed:
        pytest.skip("the backend launched no kernel of its own")
