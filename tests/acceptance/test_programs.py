"""The programs on the GPU if there is one, and in the simulator if not."""

import pytest
import torch

from tests.acceptance.cases import assert_matches_eager
from tests.acceptance.catalogue import CASES, WITHOUT_MATMUL, each_program
from tests.support.harness import DEVICE, OPTIONS, launches


def inductor_gets_it_wrong(name):
    """Asked each time, since Inductor's vectorised code depends on the processor and on the release."""
    try:
        assert_matches_eager(CASES[name], "inductor")
    except AssertionError:
        return True
    finally:
        torch._dynamo.reset()
    return False


@pytest.mark.numerical
@each_program
def test_matches_eager(name, request):
    if name == "narrow_and_wide_integer_reductions" and DEVICE == "cpu" and inductor_gets_it_wrong(name):
        reason = "the int8 amax is left to Inductor, which gets it wrong on this CPU"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    with launches() as seen:
        assert_matches_eager(CASES[name], "inductor_ext", OPTIONS)
    assert seen or name in WITHOUT_MATMUL
