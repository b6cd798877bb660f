"""Check one form of kernel: it is what runs, it is accurate, and it gives the same bits every time."""

import contextlib
import copy

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.run import ahead, device, watch
from inductor_ext import explain
from tests.support.harness import assert_accurate, in_float64

_REPEATS, _REHEARSED_REPEATS = 50, 2
_MOST_REPEATING_SECONDS = 30
_POISON = 0xFF
"""A NaN in every floating-point type, if all bytes hold it."""


@torch.no_grad()
def check(form, target, rehearsal, link):
    """Raises if anything is wrong."""
    with device.where(rehearsal):
        args = form.inputs()
    with precision_of(form):
        names = kernels_showing(form, args, target)
        compiled = ahead.ours(form.function, form.all_options, rehearsal)
        # A function may write into its arguments, so each call gets copies.
        with watch.one_by_one(link) as specs:
            got = compiled(*copy.deepcopy(args))
        launched = [spec.name for spec in specs]
        assert names & set(launched), f"{', '.join(names)} did not run; what ran is {launched}"

        exact = in_float64(form.function, copy.deepcopy(args))
        eager = form.function(*copy.deepcopy(args))
        link.suspect(dict.fromkeys(launched))
        assert_accurate(got, eager, exact)
        with link.within(_MOST_REPEATING_SECONDS):
            _assert_repeatable(compiled, args, got, _REHEARSED_REPEATS if rehearsal else _REPEATS)


def kernels_showing(form, args, target):
    """The names of the kernels that have the form. There has to be one, or the check would prove nothing."""
    kernels = explain(form.function, args, target=target, options=form.all_options).kernels
    names = {kernel.name for kernel in kernels if form.shown_by(kernel)}
    planned = [f"{kernel.name} ({kernel.schedule})" for kernel in kernels]
    assert names, f"no kernel has the form {form.name}; the plan is {planned}"
    return names


@contextlib.contextmanager
def precision_of(form):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if form.tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _assert_repeatable(compiled, args, first, repeats):
    """A race shows as bits that change from call to call."""
    for repeat in range(repeats):
        again = compiled(*copy.deepcopy(args))
        for output, expected in zip(tree_leaves(again), tree_leaves(first), strict=True):
            assert torch.equal(_bits(output), _bits(expected)), (
                f"call {repeat + 2} gave other bits than call 1"
            )
        for output in tree_leaves(again):
            # A later call gets this memory, and an element that it did not write must not look right.
            output.untyped_storage().fill_(_POISON)


def _bits(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)
