import torch

from tests.support import stand_in
from tests.support.harness import assert_accurate, randn, weight


def counting(count):
    def fn(x, w, counters):
        y = (x @ w).relu() * sum(counters)
        for counter in counters:
            counter.add_(1)
        return y, [counter.clone() for counter in counters[:1]], counters

    return fn, (randn(8, 64), weight(64, 64), [torch.tensor(start) for start in range(count)])


def test_more_counters_take_no_more_launches():
    few, many = (stand_in.run(counting, count, options={"claim": "all"}) for count in (3, 6))
    assert any(launch.kind == "ours" for launch in many.launches)
    assert len(many.launches) == len(few.launches)
    assert_accurate(many.result, many.eager, many.exact)
