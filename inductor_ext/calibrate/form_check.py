"""Check one form of kernel: it is what runs, it is accurate, and it gives the same bits every time."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from inductor_ext.calibrate.forms import Form
from inductor_ext.measure import accuracy, watch
from inductor_ext.measure.bench import Bench
from inductor_ext.measure.job import Outcome, Result
from inductor_ext.measure.worker import Link

_MOST_REPEATING_SECONDS = 30
_POISON = 0xFF
"""A NaN in every floating-point type, if all bytes hold it."""


@torch.no_grad()
def check(form: Form, bench: Bench, link: Link) -> Result:
    """It is skipped if the program brings out another form on this GPU, unless that one is wrong."""
    with bench.where:
        args = form.inputs()
    with precision_of(form):
        # A function may write into its arguments, so each call gets copies.
        try:
            eager = tree_leaves(form.function(*copy.deepcopy(args)))
        except (RuntimeError, ValueError) as error:  # Such as an FP8 product on a GPU that has none.
            return Result(Outcome.SKIPPED, f"torch cannot run it here: {error}")
        exact = tree_leaves(accuracy.in_float64(form.function, copy.deepcopy(args)))
        compiled = bench.compiled(form.function, form.all_options)
        with watch.one_by_one(link) as specs:
            got = tree_leaves(compiled(*copy.deepcopy(args)))
        names = dict.fromkeys(spec.name for spec in specs)
        traits = [watch.traits_of_traced(spec) for spec in specs]
        has_the_form = any(each >= set(form.traits) for each in traits)
        most_elaborate = max(traits, key=len, default=frozenset[str]())
        link.suspect(names, () if has_the_form else most_elaborate)
        flaw = _inaccuracy(got, eager, exact)
        if not (has_the_form or (flaw and specs)):
            return Result(Outcome.SKIPPED, f"no kernel has this form here; what ran is {list(names)}")
        with link.within(_MOST_REPEATING_SECONDS):
            flaw = flaw or _change(lambda: tree_leaves(compiled(*copy.deepcopy(args))), got, bench.repeats)
    return Result(Outcome.FAILED, flaw) if flaw else Result(Outcome.PASSED)


@contextlib.contextmanager
def precision_of(form: Form) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if form.tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _inaccuracy(got: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor]) -> str | None:
    for ours, theirs, truth in zip(got, eager, exact, strict=True):
        if not ours.is_floating_point():
            if not torch.equal(ours, theirs):
                return "its integers differ from eager's"
        elif not (errors := accuracy.errors(ours, theirs, truth)).acceptable:
            error, eagers = errors.against_float64, errors.eager_against_float64
            return f"its error is {error:.3g}, against eager's {eagers:.3g}"
    return None


def _change(call: Callable[[], Any], first: Sequence[Tensor], repeats: int) -> str | None:
    """A race shows as bits that change from call to call."""
    for repeat in range(repeats):
        again = call()
        if not all(torch.equal(_bits(a), _bits(b)) for a, b in zip(again, first, strict=True)):
            return f"call {repeat + 2} gave other bits than call 1"
        for output in again:
            # A later call gets this memory, and an element that it did not write must not look right.
            output.untyped_storage().fill_(_POISON)
    return None


def _bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)
