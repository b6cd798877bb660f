"""What the planner charges a fusion for."""

import torch

from inductor_ext.regions.region import Swap
from tests.support.harness import F16, F32, compiled, launches, randn, weight


def test_two_tables_from_one_launch_do_not_outweigh_a_rotation():
    def fn(x, query, key, angles):
        cos, sin = angles.cos().to(F16), angles.sin().to(F16)
        heads = [(x @ w).view(32, -1, 64) for w in (query, key)]
        return [y * cos + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin for y in heads]

    args = randn(32, 256), weight(256, 256), weight(256, 128), randn(32, 1, 64, dtype=F32)
    with launches() as seen:
        compiled(fn, claim="faster")(*args)
    [spec] = seen
    assert sum(isinstance(value, Swap) for value in spec.region.values) == 2
