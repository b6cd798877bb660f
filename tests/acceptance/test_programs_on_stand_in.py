"""The programs through Inductor's CUDA wrapper."""

from tests.acceptance.cases import assert_matches_eager
from tests.acceptance.catalogue import CASES, each_program
from tests.support import stand_in


def checked_launches(name):
    with stand_in.recording() as recorded:
        assert_matches_eager(CASES[name], "inductor_ext", {"claim": "all"})
    return recorded.launches


@each_program
def test_matches_eager(name):
    launches = stand_in.call(checked_launches, name)
    ours = [launch for launch in launches if launch.kind == "ours"]
    assert {launch.backward for launch in ours} == ({False, True} if CASES[name].grad else {False})
    assert {launch.spec.chip.name for launch in ours} == {stand_in.GPU_NAME}
