import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks.run.rehearsal import Rehearsal, stand_in_cuda
from inductor_ext.calibrate import form_check
from inductor_ext.calibrate.forms import FORMS
from inductor_ext.measure import watch
from inductor_ext.measure.job import Outcome

[SMALL] = (form for form in FORMS if form.name == "mma-sync")


def check(form, link):
    with stand_in_cuda():
        return form_check.check(form, Rehearsal(), link)


def test_a_form_passes_only_if_it_ran(link):
    assert check(SMALL, link).outcome == Outcome.PASSED
    absent = check(replace(SMALL, traits=("ring",)), link)
    assert absent.outcome == Outcome.SKIPPED
    assert "no kernel has this form" in absent.detail


@pytest.mark.parametrize(
    ("wrong_call", "wrong_bit", "message"),
    [(0, 1 << 14, "against eager's"), (2, 1, "call 3 gave other bits")],
)
def test_one_wrong_bit_fails(link, wrong_call, wrong_bit, message):
    calls = itertools.count()

    def flip(spec, tensors, launch):
        launch()
        if next(calls) == wrong_call:
            tensors[-1].view(torch.int16)[0, 0] ^= wrong_bit

    with watch.intercepted(flip):
        result = check(SMALL, link)
    assert result.outcome == Outcome.FAILED
    assert message in result.detail
