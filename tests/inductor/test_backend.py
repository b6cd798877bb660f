import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass

from inductor_ext.codegen import pipeline
from inductor_ext.errors import BuildWarning
from inductor_ext.inductor import backend
from inductor_ext.inductor.graph_pass import RegionPass
from inductor_ext.inductor.settings import split_settings
from inductor_ext.options import Options
from inductor_ext.region import op
from tests.support.harness import BF16, DEVICE, F32, check, compiled, launches, randn, weight
from tests.support.wrappers import inductors_kernels

pytestmark = pytest.mark.core


def layer(x, w):
    return (x @ w).relu()


def test_without_simulate_a_cpu_graph_is_inductors_and_the_log_says_so_once(caplog):
    backend._say_once.cache_clear()
    with launches() as seen, caplog.at_level(logging.WARNING, "inductor_ext"):
        for size in (16, 24):
            x = torch.randn(size, size)
            torch.testing.assert_close(
                torch.compile(torch.mm, backend="inductor_ext", dynamic=False)(x, x), x @ x
            )
    assert not seen
    assert caplog.text.count("the option simulate is not set") == 1


def test_a_wrapper_in_cpp_gets_no_pass():
    graph = torch.fx.symbolic_trace(layer)
    assert backend._has_a_target(graph, [torch.ones(2, 2)], Options("h100"), {})
    assert not backend._has_a_target(graph, [torch.ones(2, 2)], Options("h100"), {"cpp_wrapper": True})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulat": "h100"}, "unknown option 'simulat'; did you mean 'simulate'"),
        ({"triton.cudagraph": True}, "did you mean 'triton.cudagraphs'"),
        ({"simulate": "h101"}, "unknown target 'h101'; the targets are a100"),
        ({"simulate": True}, "unknown target True"),
        ({"claim": "every"}, "'faster' or 'all', not 'every'"),
        ({"triton.cudagraphs": "no"}, "True or False, not 'no'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(layer, backend="inductor_ext", options=options)(torch.ones(2, 2), torch.ones(2, 2))


def test_modes_and_inductors_options_are_passed_on():
    assert split_settings("reduce-overhead", None) == (Options(), {"triton.cudagraphs": True})
    assert split_settings(None, {"claim": "all", "max-autotune": True}) == (
        Options(claim="all"),
        {"max_autotune": True},
    )


def test_the_users_own_pass_runs_first_and_is_part_of_the_cache_key():
    class ReluToTanh(CustomGraphPass):
        def __call__(self, graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
                node.target = torch.ops.aten.tanh.default

        def uuid(self):
            return "relu to tanh"

    x, w = randn(16, 32, dtype=F32), weight(32, 16, F32)
    with launches() as seen:
        got = compiled(layer, post_grad_custom_pre_pass=ReluToTanh())(x, w)
    assert "tanh" in seen[0].name
    torch.testing.assert_close(got, (x @ w).tanh())
    assert "relu to tanh" in RegionPass(Options(), [ReluToTanh()], []).uuid()
    assert RegionPass(Options(), [lambda graph: None], []).uuid() is None


def test_a_region_that_fails_to_build_warns_and_the_others_stay_ours():
    def fn(x, w):
        return ((x @ w).cosh() @ w).relu()

    def write(spec, *rest, real=pipeline.write):
        if "cosh" in spec.name:
            raise RuntimeError("the compiler crashed")
        return real(spec, *rest)

    args = randn(16, 16, std=0.5), weight(16, 16)
    with mock.patch.object(pipeline, "write", write), inductors_kernels():
        with pytest.warns(BuildWarning, match=r"(?s)the compiler crashed.*test_backend.py"):
            [spec] = check(fn, *args, claim="faster")
        assert "relu" in spec.name
        with pytest.raises(Exception, match="the compiler crashed"):
            compiled(fn, claim="all")(*args)


@pytest.mark.numerical
def test_autocast_and_graph_breaks():
    def fn(x, w):
        with torch.autocast(DEVICE, dtype=BF16):
            hidden = F.linear(x, w).relu()
            torch._dynamo.graph_break()
            return F.linear(hidden, w)

    check(fn, randn(24, 32, dtype=F32), weight(32, 32, F32), kinds=["matmul"] * 2)


@pytest.mark.numerical
def test_matmuls_inside_control_flow():
    def fn(flag, x, w):
        return torch.cond(flag, layer, lambda x, w: (x @ w).tanh(), (x, w))

    for flag in (True, False):
        [spec] = check(fn, torch.tensor(flag, device=DEVICE), randn(16, 32), weight(32, 24))
        assert ("relu" in spec.name) == flag


def test_a_spec_is_one_line_of_json_that_reads_back_equal():
    def fn(x, w):
        return torch.where((x @ w).view(-1, 4, 6).transpose(0, 1) > 0, -0.0, torch.nan).contiguous()

    with launches() as seen:
        compiled(fn, dynamic=True)(randn(10, 32), weight(32, 24))
    text = op.dumps.__wrapped__(seen[0])
    assert "\n" not in text
    assert op.loads.__wrapped__(text) == seen[0]
