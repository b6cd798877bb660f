import pytest
import torch

from tests.fuzz import opinfo
from tests.virtual_gpu import gpu


@pytest.fixture(scope="module")
def process():
    """Not the shared one, since importing the samples changes torch's settings."""
    with gpu.fresh_process() as process:
        yield process


@pytest.mark.parametrize(
    "name", [pytest.param("remainder", marks=pytest.mark.slow), "argmax", "var_mean", "baddbmm"]
)
@pytest.mark.sampled
def test_torchs_samples_match_eager(process, name):
    counts, faults = process.call(opinfo.run_samples, name, [torch.float32], 6)
    assert not faults
    assert counts["ours"]
