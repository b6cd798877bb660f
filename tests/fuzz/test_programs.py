"""A few of the random programs. `python -m tests.fuzz` runs any number."""

import pytest

from tests.fuzz.generate import generate
from tests.fuzz.judge import as_script, judge


@pytest.mark.parametrize("seed", range(14))
def test_matches_eager(seed):
    source = generate(seed)
    verdict = judge(source)
    assert not verdict.backend.fault, f"{verdict}\n{as_script(source)}"


def test_a_seed_gives_one_program():
    assert generate(1) == generate(1) != generate(2)
