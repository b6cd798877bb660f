"""The programs on the GPU if there is one. If not, on the virtual GPU, and in Gluon in the simulator."""

import pytest

from tests.acceptance.cases import assert_matches_eager
from tests.acceptance.catalogue import CASES, each_program
from tests.support.harness import OPTIONS, launches
from tests.virtual_gpu import gpu


@pytest.mark.gpu
@pytest.mark.numerical
@each_program
def test_matches_eager(name):
    with launches() as seen, gpu.recording() as recorded:
        assert_matches_eager(CASES[name], "inductor_ext", {"claim": "all"})
    assert seen
    if gpu.target_here():
        assert {x.backward for x in recorded.launches if x.kind == "ours"} == {False, CASES[name].grad}


@pytest.mark.numerical
@each_program
@pytest.mark.sampled
def test_matches_eager_in_gluon(name):
    with launches() as seen:
        assert_matches_eager(CASES[name], "inductor_ext", OPTIONS | {"gluon": True})
    assert seen
