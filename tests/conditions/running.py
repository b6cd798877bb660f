"""Each file here attacks one condition that rewrites rest on, with programs that run on the virtual GPU."""

import torch

from tests.support.harness import F32, assert_accurate, randn
from tests.virtual_gpu import gpu


def run(build, *args, dynamic=None, **options):
    """The recording of one call, whose result is as accurate as the project promises."""
    recorded = gpu.run(build, *args, dynamic=dynamic, options={"claim": "all"} | options)
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    return recorded


def kinds(recorded, backward=False):
    """The kinds of our kernels that one pass launched."""
    ours = (each for each in recorded.launches if each.kind == "ours" and each.backward == backward)
    return [each.spec.region.kind for each in ours]


def labels(count, classes):
    return torch.randint(classes, (count,)).cuda()


def heads(queries, keys, width=16, dtype=F32):
    return tuple(randn(1, 2, count, width, dtype=dtype) for count in (queries, keys, keys))
