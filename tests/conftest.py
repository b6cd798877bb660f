import collections
import contextlib
import logging
import os
from unittest import mock

# Spares Inductor's CPU backend from probing the compiler for each vector instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# The tests are of the default constants, whatever this machine has been calibrated to.
os.environ["INDUCTOR_EXT_PROFILE"] = ""

import pytest
import torch
import triton

import inductor_ext  # noqa: F401  (registers the backend in a checkout that is not installed)
from inductor_ext.measure.worker import Link
from tests.support.harness import waits_taken_on_trust
from tests.virtual_gpu import gpu, marks


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def disassembles_only_where_it_tells(request):
    """Core tests that compile at real sizes read where each binary waits."""
    marked = request.node.get_closest_marker
    is_read = torch.cuda.is_available() or (marked("core") and not marked("numerical"))
    with contextlib.nullcontext() if is_read else waits_taken_on_trust():
        yield


def pytest_configure():
    if gpu.target_here():
        torch.cuda.init()  # The virtual GPU wraps some functions, and has to before a test patches them.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test's cases, all but every third become slow. Core ones are left as they are."""
    counts = collections.Counter()
    for item in items:
        marks_of_it = {mark.name for mark in item.iter_markers()}
        if "sampled" in marks_of_it and marks_of_it.isdisjoint({"core", "slow"}):
            if counts[item.function] % 3:
                item.add_marker(pytest.mark.slow)
            counts[item.function] += 1


def pytest_pyfunc_call(pyfuncitem):
    # pytest listens to every logger, and a listener on this one has torch print each graph at each stage.
    logging.getLogger("torch.__trace").handlers.clear()
    if target := marks.target_for(pyfuncitem):
        marks.run_on(target, pyfuncitem)
        return True
    return None


@pytest.fixture
def uncached():
    """For tests that change the planner behind the back of Inductor's cache key."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def unsplit(uncached, monkeypatch):
    """Plan a few rows as if there were many, which would take long to simulate."""
    monkeypatch.setattr("schedules.reduction.column_splits", lambda problem, target: 1)


@pytest.fixture(autouse=True)
def scratch_for_the_sanitiser():
    """Instrumented kernels keep their records in global memory, which Triton asks its caller for."""
    if triton.knobs.compilation.instrumentation_mode:
        triton.set_allocator(
            lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda")
        )


@pytest.fixture
def link(tmp_path):
    """A worker's link to a pool that lets it go at once."""
    return Link(mock.Mock(), tmp_path / "gpu.lock")
