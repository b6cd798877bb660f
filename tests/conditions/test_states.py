"""A recurrent state is read once and written once, in place, unless something else needs its old value."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.measure.served_attention import (
    convolution_inputs,
    delta_inputs,
    delta_rule,
    short_convolution,
)
from tests.conditions.running import kinds, run
from tests.support.harness import F32, compiled, launches, randn


def with_products(q, k, v, decay, rate, state):
    decayed = state * decay.sigmoid()[..., None, None]
    error = (v - torch.einsum("bhk,bhkv->bhv", k, decayed)) * rate.sigmoid()[..., None]
    state.copy_(decayed + k[..., None] * error[..., None, :])
    return torch.einsum("bhk,bhkv->bhv", q, state)


def selective_scan(q, k, v, decay, rate, state):
    state.mul_(decay.sigmoid()[..., None, None]).add_((rate[..., None] * v)[..., None] * k[..., None, :])
    return (state @ q[..., None])[..., 0]


def reads_the_old_state(q, k, v, decay, rate, state):
    old = state.mT.cumsum(-1)
    return delta_rule(q, k, v, decay, rate, state), old


def transposes_the_state(q, k, v, decay, rate, state):
    state.copy_(state + state.mT * (state * k[..., None]).sum(-2, keepdim=True))
    return (state * q[..., None]).sum(-2)


@pytest.mark.parametrize(
    ("fn", "rows"), [(delta_rule, 16), (delta_rule, 1), (with_products, 16), (selective_scan, 16)]
)
def test_by_default_a_step_is_one_launch(fn, rows):
    with torch.device("meta"):
        inputs = delta_inputs(rows)()
    report = explain(fn, inputs)
    assert report.totals.launches == len(report.kernels) == 1
    assert report.totals.moved_bytes < 1.25 * 2 * inputs[-1].nbytes
    assert report.totals.peak_bytes == inputs[0].nbytes


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("fn", "dynamic", "is_in_place"),
    [
        (with_products, True, True),
        (selective_scan, None, True),
        (reads_the_old_state, None, False),
        (transposes_the_state, None, False),
    ],
)
def test_a_step_and_its_new_state(fn, dynamic, is_in_place):
    def build():
        with torch.device("cuda"):
            return (lambda *inputs: (fn(*inputs), inputs[-1])), delta_inputs(3, 2, 40)()

    launched = run(build, dynamic=dynamic).launches
    ours = [each.spec.region for each in launched if each.kind == "ours"]
    assert ours
    is_in_place &= not dynamic
    assert any(output.in_place for region in ours for output in region.outputs) == is_in_place
    assert len(launched) == 1 or not is_in_place


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("fn", [delta_rule, with_products])
def test_a_state_that_is_kept_in_16_bits(fn):
    """The step reads back what it has stored, and so has to see the rounding."""

    def step(*inputs):
        wide = inputs[-1].to(inputs[0].dtype, copy=True)
        result = fn(*inputs[:-1], wide)
        return result, inputs[-1].copy_(wide).float().sum(-2), inputs[-1]

    def build():
        with torch.device("cuda"):
            *others, state = delta_inputs(3, 2, 40)()
        return step, (*others, state.bfloat16())

    [launch] = run(build).launches
    assert any(output.in_place for output in launch.spec.region.outputs)


@pytest.mark.virtual_gpu
def test_a_short_convolutions_step_joins_the_norm_that_reads_it():
    def step(x, window, taps, bias):
        joined = torch.cat([window, x[..., None]], -1)
        window.copy_(joined[..., 1:])
        return F.normalize(F.silu(F.conv1d(joined, taps, bias, groups=len(taps))[..., -1]), dim=-1), window

    recorded = run(
        lambda: (step, [randn(*shape, dtype=F32) for shape in [(3, 70), (3, 70, 4), (70, 1, 4), (70,)]])
    )
    assert {each.kind for each in recorded.launches} == {"ours"}


def shifted(window, x, other):
    old = window.clone()
    window.copy_(torch.cat([window, x], -1)[..., x.shape[-1] :])
    return old.cumsum(0)


def shifted_right(window, x, other):
    window.copy_(torch.cat([x, window], -1)[..., : window.shape[-1]])


def from_the_next_row(window, x, other):
    window.copy_(torch.cat([torch.cat([window[1:], window[:1]])[..., 2:], x], -1))


def appends_what_is_overwritten(window, x, other):
    window.copy_(torch.cat([window, x], -1)[..., 2:])
    x.mul_(2)


def in_two_windows(window, x, other):
    other.copy_(torch.cat([other, window[..., :2]], -1)[..., 2:])
    window.copy_(torch.cat([window, x], -1)[..., 2:])


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("fn", "width", "in_place"),
    [
        (shifted, 3, 1),
        (shifted_right, 200, 1),
        (shifted_right, 300, 0),
        (from_the_next_row, 4, 0),
        (appends_what_is_overwritten, 4, 0),
        (in_two_windows, 4, 1),
    ],
)
def test_a_window_is_shifted_in_place_only_where_nothing_needs_the_old_one(fn, width, in_place):
    def step(x, window, other):
        return [each for each in (fn(window, x, other), window, x, other) if each is not None]

    recorded = run(lambda: (step, [randn(5, 70, n) for n in (2, width, width)]))
    assert len(kinds(recorded)) == in_place


@pytest.mark.numerical
def test_a_convolution_of_a_tensor_with_itself():
    def fn(x):
        return torch.nn.functional.conv1d(x, x, padding=7).softmax(-1)

    x = randn(2, 3, 8, dtype=torch.float32)
    with launches() as seen:
        torch.testing.assert_close(compiled(fn)(x), fn(x))
    assert seen


def test_a_convolution_that_is_written_out_costs_no_further_launch():
    with torch.device("meta"):
        inputs = convolution_inputs(16, 8192)()
    report = explain(short_convolution, inputs)
    assert report.totals.launches <= report.inductors_totals.launches
    assert explain(short_convolution, inputs, options={"batch_invariant": True}).kernels


@pytest.mark.numerical
def test_a_number_is_copied_into_a_state():
    def fn(x, state):
        state.copy_(2)
        return x.softmax(-1)

    state = randn(3, 4)
    with launches() as seen:
        compiled(fn)(randn(3, 40), state)
    assert seen and (state == 2).all()


@pytest.mark.virtual_gpu
def test_a_window_keeps_a_lossy_cast_of_what_it_appends():
    """Through FP8, since torch 2.11 erases a round trip through 16 bits before our pass."""

    def step(window, x):
        return window.copy_(torch.cat([window, x.to(torch.float8_e4m3fn).float()], -1)[..., 1:])

    recorded = run(lambda: (step, [randn(5, 70, n, dtype=F32) for n in (4, 1)]))
    assert kinds(recorded) == ["copy"]
    assert torch.equal(recorded.result, recorded.eager)
