"""Every form of kernel runs as compiled PTX, at the size that calibration gives it, with no race or spill."""

import re
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from inductor_ext.calibrate.form_check import precision_of
from inductor_ext.calibrate.forms import FORMS
from inductor_ext.codegen import pipeline
from inductor_ext.measure import accuracy
from inductor_ext.runtime import overlap
from tests.virtual_gpu import gpu
from tests.virtual_gpu.emulator import launch as emulator

LACKS = {
    "a100": {"tma", "ring", "dependent launch", "promoted", "scaled steps", "float8_e4m3fn"},
    "b200": {"ring"},
}
"""A form with one of these traits does not exist on that GPU."""
PRICED_OUT = {
    "a100": {"computed-operand", "producers-sums-bfloat16", "four-bit-words"},
    "b200": {"wgmma", "tma-residual-and-sums", "four-bit-words", "four-bit-table", "statistics-along-keys"},
}
"""At their sizes, these programs get a form there that another of the programs brings out too."""
LONGEST = {
    *("tma-siblings-rotary", "attention-window", "attention-under-a-mask", "scoring", "padded-operand"),
    *("split-float32", "thin-product-float32", "fp8-product-blocks", "producers-sums-float16"),
}
"""CI runs these only on the H100."""
INSTEAD_OF_WGMMA = {"h100": "wgmma", "a100": "mma.sync", "b200": "tcgen05"}
TIMES_EAGERS_WORST = 3
"""A norm can hide one wrong element, so the largest error is bounded too."""
CHUNK = 1 << 17
"""The largest results are compared many times faster in pieces that stay in the cache."""


def errors_of(result, exact):
    """The norm of the error and its largest element, each relative to the reference's."""
    sizes = []
    for ours, truth in zip(*(x.cpu().flatten().split(CHUNK) for x in (result, exact)), strict=True):
        error = ours - truth
        sizes.append(torch.stack([error.norm(), truth.norm(), error.abs().max(), truth.abs().max()]))
    error_norms, norms, worst, largest = torch.stack(sizes).unbind(1)
    return (error_norms.norm() / norms.norm()).item(), (worst.max() / largest.max()).item()


@torch.no_grad()
def check(form):
    args = form.inputs()

    def copies():
        """A form may write into its arguments."""
        return [each.cuda() for each in args]

    with precision_of(form):
        compiled = torch.compile(form.function, backend="inductor_ext", options=form.all_options)
        with gpu.recording() as recorded, mock.patch.object(overlap, "_copy") as copy_for_an_overlap:
            got = compiled(*copies())
        copy_for_an_overlap.assert_not_called()
        eager, exact = form.function(*copies()), accuracy.in_float64(form.function, copies())

    wanted = {INSTEAD_OF_WGMMA[gpu.target_here()] if x == "wgmma" else x for x in form.traits}
    specs = {launch.spec for launch in recorded.launches if launch.kind == "ours"}
    ran = [pipeline.build(spec, pipeline.traced_variant(spec), spec.hints) for spec in specs]
    assert any(kernel.traits >= wanted for kernel in ran), [sorted(kernel.traits) for kernel in ran]
    assert not any(kernel.resources.spill_bytes for kernel in ran)

    for ours, theirs, truth in zip(*map(tree_leaves, (got, eager, exact)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs)
            continue
        truth = truth.cpu()
        (error, worst), (eagers, eagers_worst) = errors_of(ours, truth), errors_of(theirs, truth)
        assert error <= accuracy.TIMES_EAGERS_ERROR * eagers + accuracy.REORDERED_SUM
        assert worst <= TIMES_EAGERS_WORST * eagers_worst + accuracy.REORDERED_SUM


@pytest.mark.core
@pytest.mark.virtual_gpu
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_on_an_h100(form):
    check(form)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(
            form,
            marks=[pytest.mark.virtual_gpu(target), *[pytest.mark.slow] * (form.name in LONGEST)],
            id=f"{target}-{form.name}",
        )
        for target, lacks in LACKS.items()
        for form in FORMS
        if lacks.isdisjoint(form.traits) and form.name not in PRICED_OUT[target]
    ],
)
def test_on_other_gpus(form):
    check(form)


@pytest.mark.core
@pytest.mark.virtual_gpu
def test_a_planted_race_fails_its_form():
    [form], run = (form for form in FORMS if form.name == "row-across-warps"), emulator.run

    def without_barriers(ptx, launch, **settings):
        return run(re.sub(r"bar\.sync\s+0;", "", ptx), launch, **settings)

    with mock.patch.object(emulator, "run", without_barriers), pytest.raises(RuntimeError, match="race: "):
        check(form)
