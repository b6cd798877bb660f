"""A recurrent state is read once and written once, in place, unless something else needs its old value."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain
from inductor_ext.measure.served_attention import delta_inputs, delta_rule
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

    ours = [each.spec.region for each in run(build, dynamic=dynamic).launches if each.kind == "ours"]
    assert ours
    assert any(output.in_place for region in ours for output in region.outputs) == (
        is_in_place and not dynamic
    )


@pytest.mark.virtual_gpu
def test_a_short_convolutions_step_joins_the_norm_that_reads_it():
    def step(x, window, taps, bias):
        joined = torch.cat([window, x[..., None]], -1)
        window.copy_(joined[..., 1:])
        return F.normalize(F.silu(F.conv1d(joined, taps, bias, groups=len(taps))[..., -1]), dim=-1), window

    recorded = run(
        lambda: (step, [randn(*shape, dtype=F32) for shape in [(3, 70), (3, 70, 4), (70, 1, 4), (70,)]])
    )
    assert kinds(recorded) and "extern" not in {each.kind for each in recorded.launches}


@pytest.mark.numerical
def test_a_convolution_of_a_tensor_with_itself():
    def fn(x):
        return torch.nn.functional.conv1d(x, x, padding=7).softmax(-1)

    x = randn(2, 3, 8, dtype=torch.float32)
    with launches() as seen:
        torch.testing.assert_close(compiled(fn)(x), fn(x))
    assert seen
