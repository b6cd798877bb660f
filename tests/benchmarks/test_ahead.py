import pytest
import torch

from benchmarks.run import ahead
from benchmarks.run.rehearsal import Rehearsal
from tests.support.harness import launches, randn, weight


@pytest.mark.core
def test_compiling_ahead_runs_nothing_and_leaves_nothing_to_compile(link):
    args = randn(16, 32), weight(32, 16)
    compiled = Rehearsal().compiled(lambda x, w: (x @ w).relu(), {"claim": "all"})
    with launches() as seen:
        ahead.compile_call(compiled, args, link)
        assert not seen
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(*args)
        assert len(seen) == 1
