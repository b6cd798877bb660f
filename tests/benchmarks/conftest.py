from unittest import mock

import pytest

from benchmarks.run.worker import Link


@pytest.fixture
def link(tmp_path):
    """A worker's link to a pool that lets it go at once."""
    return Link(mock.Mock(), tmp_path / "gpu.lock")
