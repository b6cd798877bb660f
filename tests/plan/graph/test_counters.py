import pytest
import torch

from tests.support.harness import assert_accurate, randn, weight
from tests.virtual_gpu import gpu


def counting(count):
    def fn(x, w, counters):
        y = (x @ w).relu() * sum(counters)
        for counter in counters:
            counter.add_(1)
        return y, [counter.clone() for counter in counters[:1]], counters

    return fn, (randn(8, 64), weight(64, 64), [torch.tensor(start).cuda() for start in range(count)])


@pytest.mark.virtual_gpu
def test_more_counters_take_no_more_launches():
    few, many = (gpu.run(counting, count, options={"claim": "all"}) for count in (3, 6))
    assert any(launch.kind == "ours" for launch in many.launches)
    assert len(many.launches) == len(few.launches)
    assert_accurate(many.result, many.eager, many.exact)
