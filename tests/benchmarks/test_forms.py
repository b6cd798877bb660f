import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks.forms import FORMS, REHEARSED
from benchmarks.run import form_check, watch
from benchmarks.run.rehearsal import stand_in_cuda

SMALL = REHEARSED[0]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_each_program_brings_out_its_form_on_an_h100(form):
    with torch.device("meta"):
        args = form.inputs()
    with form_check.precision_of(form):
        assert form_check.kernels_showing(form, args, "h100")


def check(form, link):
    with stand_in_cuda():
        form_check.check(form, "h100", True, link)


def test_a_form_that_is_not_planned_fails(link):
    with pytest.raises(AssertionError, match="no kernel has the form"):
        check(replace(SMALL, shown_by=lambda kernel: kernel.language == "gluon"), link)


def test_a_form_that_is_planned_but_does_not_run_fails(link, monkeypatch):
    monkeypatch.setattr("benchmarks.run.ahead.ours", lambda fn, options, rehearsal: fn)
    with pytest.raises(AssertionError, match="did not run"):
        check(SMALL, link)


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

    with watch.intercepted(flip), pytest.raises(AssertionError, match=message):
        check(SMALL, link)
