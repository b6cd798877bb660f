"""An output takes the buffer of an input that dies in its launch, where no read can come after the write."""

import pytest
import torch
from torch._inductor.test_operators import realize

from inductor_ext.transforms.overwriting import overwritable
from tests.support.harness import F32, assert_accurate, compiled, launches, randn, weight
from tests.virtual_gpu import gpu

SIDE = 96


PROGRAMS = {
    "a softmax": (lambda y, w, x: y.softmax(-1), True),
    "a residual": (lambda y, w, x: x @ w + y, True),
    "a product's operand": (lambda y, w, x: y @ w + y, False),
    "read transposed": (lambda y, w, x: x @ w + y.t(), False),
    "read at two places": (lambda y, w, x: x @ w + y + y.flip(0), False),
    "another dtype": (lambda y, w, x: y.softmax(-1).half(), False),
    "needed by another output": (lambda y, w, x: (x @ w + y, (x @ w * y).half()), False),
    "returned too": (lambda y, w, x: (y.softmax(-1), y), True),
    "read later": (lambda y, w, x: realize(y.softmax(-1)) + y.t(), True),
    "returned through a view": (lambda y, w, x: (y.softmax(-1), y.t()), True),
}
"""Each with whether the launch could overwrite `y`, were it to die there."""


def inputs():
    return randn(SIDE, SIDE, dtype=F32), weight(SIDE, SIDE, F32), randn(SIDE, SIDE, dtype=F32)


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_may_be_overwritten(name):
    fn, is_safe = PROGRAMS[name]
    y, w, x = inputs()
    with launches() as seen:
        compiled(fn)(y, w, x)
    assert [bool(overwritable(spec.region)) for spec in seen] == [is_safe]


def after_a_temporary(name):
    return lambda y, w, x: PROGRAMS[name][0](realize(y * 2), w, x), inputs()


@pytest.mark.parametrize(
    ("name", "settings", "buffers"),
    [
        pytest.param("a softmax", {}, 1, marks=pytest.mark.core),
        ("a softmax", {"inplace_buffers": False}, 2),
        ("a residual", {}, 1),
        ("a product's operand", {}, 2),
        ("returned too", {}, 2),
        ("read later", {}, 3),
        pytest.param("returned through a view", {}, 2, marks=pytest.mark.core),
    ],
    ids=str,
)
@pytest.mark.virtual_gpu
def test_only_a_buffer_that_dies_is_taken(name, settings, buffers):
    ours = gpu.run(after_a_temporary, name, options={"claim": "all", **settings})
    assert any(launch.kind == "ours" for launch in ours.launches)
    assert_accurate(ours.result, ours.eager, ours.exact)
    assert ours.peak_bytes == buffers * 4 * SIDE * SIDE


@pytest.mark.virtual_gpu
def test_verify_reads_an_input_before_it_is_overwritten():
    ours = gpu.run(after_a_temporary, "a residual", options={"claim": "all", "verify": True})
    [launch] = (each for each in ours.launches if each.kind == "ours")
    assert launch.writes[0] in launch.reads
    assert_accurate(ours.result, ours.eager, ours.exact)


@pytest.mark.numerical
def test_the_callers_tensor_is_never_overwritten():
    [y, *_] = inputs()
    before = y.clone()
    with launches() as seen:
        compiled(lambda y: y.softmax(-1))(y)
    assert overwritable(seen[0].region)
    assert torch.equal(y, before)
