import pytest
import torch

from tests.fuzz import opinfo
from tests.support.stand_in import on_device
from tests.support.stand_in_process import Process


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    """Not the stand-in's shared one, since importing the samples changes torch's settings."""
    with Process(tmp_path_factory.mktemp("opinfo")) as process:
        yield process


@pytest.mark.parametrize(
    "name", [pytest.param("remainder", marks=pytest.mark.slow), "argmax", "var_mean", "baddbmm"]
)
def test_torchs_samples_match_eager(process, name):
    counts, faults = process.call(on_device, opinfo.run_samples, (name, [torch.float32], 6), {})
    assert not faults
    assert counts["ours"]
