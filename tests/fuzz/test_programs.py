"""A few of the random programs. `python -m tests.fuzz` runs any number."""

import pytest

from tests.fuzz.generate import generate
from tests.fuzz.judge import as_script, judge


@pytest.mark.parametrize("first", [0, 7])
def test_matches_eager(first):
    """torch itself fails to trace a few of the programs."""
    verdicts = {source: judge(source) for source in map(generate, range(first, first + 7))}
    assert sum(verdict.backend.ours > 0 for verdict in verdicts.values()) >= 4
    for source, verdict in verdicts.items():
        assert not verdict.mismatch, f"{verdict}\n{as_script(source)}"


def test_a_seed_gives_one_program():
    assert generate(1) == generate(1) != generate(2)
