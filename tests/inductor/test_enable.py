"""`enable`, and the plug-in for servers."""

import json
import threading
import tomllib
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._inductor import compile_fx, config
from torch.fx.experimental.proxy_tensor import make_fx

import inductor_ext
from inductor_ext.inductor import backend, enabling
from tests.support.harness import OPTIONS, assert_accurate, in_float64, launches, randn, weight
from tests.support.process import Process

ROOT = Path(__file__).parents[2]


def layer(x, w):
    return (x @ w).relu()


def kernels_of(**settings):
    torch._dynamo.reset()
    inputs = randn(24, 64), weight(64, 40)
    with launches() as seen:
        result = torch.compile(layer, **settings)(*inputs)
    return [spec.name.rpartition("_")[0] for spec in seen], result, inputs


@pytest.mark.core
def test_a_block_switches_it_on_and_off_in_every_thread():
    with inductor_ext.enable(OPTIONS):
        found = []
        thread = threading.Thread(target=lambda: found.extend(kernels_of()))
        thread.start()
        thread.join()
    names, result, inputs = found
    assert names == ["matmul_relu"]
    assert_accurate(result, layer(*inputs), in_float64(layer, inputs))
    assert kernels_of()[0] == []


def test_a_compiles_own_pass_runs_first_and_ours_runs_once():
    def to_tanh(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.tanh.default

    with inductor_ext.enable(OPTIONS | {"skip": "matmul_00000000"}), inductor_ext.enable(OPTIONS):
        assert kernels_of(options={"post_grad_custom_pre_pass": to_tanh})[0] == ["matmul_tanh"]
        assert kernels_of(backend="inductor_ext", options=OPTIONS)[0] == ["matmul_relu"]
        report = inductor_ext.explain(layer, (randn(24, 64), weight(64, 40)), options=OPTIONS)
    assert (report.totals.launches, report.inductors_totals.launches) == (1, 2)


def test_a_backward_pass_after_the_block_is_ours_too():
    with inductor_ext.enable(OPTIONS):
        result = torch.compile(layer)(randn(24, 64), weight(64, 40).requires_grad_())
    with launches() as seen:
        result.sum().backward()
    assert seen


def test_inductors_options_reach_a_graph_that_we_leave_alone():
    seen = []
    with inductor_ext.enable({"post_grad_custom_post_pass": seen.append}):
        torch.compile(torch.neg)(torch.ones(3))
    assert len(seen) == 1


def test_a_bad_option_is_named_at_once():
    with pytest.raises(ValueError, match="did you mean 'claim'"):
        inductor_ext.enable({"clam": "all"})


@pytest.fixture(params=["vllm.general_plugins", "sglang.srt.plugins"])
def plug_in(request):
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    with (
        mock.patch.object(compile_fx, "compile_fx", compile_fx.compile_fx),
        config.patch(unsafe_marked_cacheable_functions={}),
    ):
        yield EntryPoint("inductor_ext", groups[request.param]["inductor_ext"], request.param).load()


def test_a_servers_plug_in_does_what_the_environment_says(plug_in, monkeypatch):
    inductors, key = compile_fx.compile_fx, config.save_config_portable()
    plug_in()
    assert compile_fx.compile_fx is inductors
    for text in ("yes", "[]", "{claim: all}"):
        monkeypatch.setenv(enabling.VARIABLE, text)
        with pytest.raises(ValueError, match="INDUCTOR_EXT_ENABLE is 1, or options as a JSON object"):
            plug_in()
    monkeypatch.setenv(enabling.VARIABLE, '{"simulate": "h100", "claim": "all"}')
    plug_in()
    assert kernels_of(options={"post_grad_custom_post_pass": lambda graph: None})[0] == ["matmul_relu"]
    assert config.save_config_portable() != key


def test_the_log_names_the_flag_when_dynamo_gives_up_on_a_checkpoint(caplog):
    calls = []

    def block(x):
        calls.append(1)
        return x.sin()

    def fn(x, w):
        return layer(torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False), w)

    backend._warn_of_checkpointing.cache_clear()
    with inductor_ext.enable(OPTIONS):
        torch.compile(fn)(randn(24, 64).requires_grad_(), weight(64, 40))
    assert "skip_fwd_side_effects_in_bwd_under_checkpoint = True" in caplog.text


def compiled_as_vllm_does(cache):
    from vllm.compilation.compiler_interface import InductorStandaloneAdaptor, get_inductor_factors
    from vllm.config.utils import Range
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert "inductor_ext" in str(get_inductor_factors())
    inputs, compiler = (
        [randn(24, 64), weight(64, 40)],
        InductorStandaloneAdaptor("binary", use_aot_compile=False),
    )
    compiler.initialize_cache(cache)
    compiled, _ = compiler.compile(
        make_fx(lambda *x: (layer(*x),))(*inputs), inputs, {}, Range(24, 24), "key"
    )
    with launches() as seen:
        assert_accurate(compiled(*inputs)[0], layer(*inputs), in_float64(layer, inputs))
    assert len(seen) == 1


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="it needs vLLM 0.36, and this package installed")
def test_vllms_own_loader_and_compiler_run_our_kernel(tmp_path):
    with Process({enabling.VARIABLE: json.dumps(OPTIONS), "VLLM_NO_USAGE_STATS": "1"}) as process:
        process.call(compiled_as_vllm_does, str(tmp_path))
