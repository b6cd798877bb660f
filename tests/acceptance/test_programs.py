"""The programs on the GPU if there is one, and in the simulator if not."""

import pytest

from tests.acceptance.cases import assert_matches_eager
from tests.acceptance.catalogue import CASES, each_program
from tests.support.harness import OPTIONS, launches


@pytest.mark.numerical
@each_program
def test_matches_eager(name):
    with launches() as seen:
        assert_matches_eager(CASES[name], "inductor_ext", OPTIONS)
    assert seen


@pytest.mark.numerical
@each_program
def test_matches_eager_in_gluon(name):
    with launches() as seen:
        assert_matches_eager(CASES[name], "inductor_ext", OPTIONS | {"gluon": True})
    assert seen
