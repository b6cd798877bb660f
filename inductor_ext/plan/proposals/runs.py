"""Leave a float32 head to the library, one run of rows at a time, so that each run stays in L2.

    argmin(x @ w)  ->  for each run:  result[run] = argmin(x[run] @ w)

Without tensor cores the library's product is faster than ours, which would otherwise reduce it in passing.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import operand_dtype, operands_of
from inductor_ext.fx.nodes import fake, size_bytes
from inductor_ext.plan.baseline import inductors_us
from inductor_ext.plan.growth.heads import Head
from inductor_ext.plan.pricing import Pricing
from inductor_ext.plan.proposal import Change, NewCall, Output
from inductor_ext.region.candidate import Candidate, hint
from inductor_ext.region.dtypes import FLOAT32
from inductor_ext.region.region import Tensor
from inductor_ext.transforms.splitting import one_run_of_rows
from schedules.planning import Unfused
from schedules.units import ceil_div, next_power_of_two

aten = torch.ops.aten
_MOST_RUNS = 64


def in_runs_of_rows(
    head: Head, candidate: Candidate[Node], origins: Sequence[Node], pricing: Pricing
) -> tuple[Change, Sequence[Output | NewCall], float]:
    """Each run's launch writes its rows of the outputs. Also gives those, and the predicted time."""
    region, product, target = candidate.region, fake(head.anchor), pricing.target
    count = min(next_power_of_two(ceil_div(size_bytes(head.anchor), target.chip.l2_bytes)), _MOST_RUNS)
    is_plain = (
        operand_dtype(head.anchor) == FLOAT32
        and product.ndim == 2
        and not head.products[head.anchor].transposed
    )
    if not (count > 1 and is_plain and len(head.products) == len(region.dots) == 1):
        raise Unsupported("it is not one large product in float32")
    if not guard_or_false((rows := product.shape[0]) >= 2 * count):
        raise Unsupported("its rows are too few")
    (a, b), call = operands_of(head.anchor), functools.partial((change := Change()).call, head.anchor)

    def empty(tensor: Tensor) -> NewCall:
        layout = (list(map(candidate.evaluated, sizes)) for sizes in (tensor.shape, tensor.strides))
        return call(aten.empty_strided.default, *layout, dtype=tensor.dtype.in_torch, device=product.device)

    results: Sequence[Any] = list(map(empty, region.outputs))
    for number in range(count):
        start = number * (rows // count)
        stop = rows if number == count - 1 else start + rows // count
        piece: Any = call(aten.mm.default, call(aten.slice.Tensor, a, 0, start, stop), b)
        run = replace(candidate, sizes=(*candidate.sizes, start, stop - start), destinations=tuple(results))
        results = change.launch(run.with_region(one_run_of_rows(region, stop - start), piece), origins)
    library_us = count * inductors_us([head.anchor], Unfused(), target, hint(rows) // count)
    return change, results, library_us + sum(pricing.plan(x.candidate).predicted_us for x in change.launches)
