"""On a hit in Inductor's disk cache our pass never runs, so the cached wrapper has to be enough."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from inductor_ext.inductor.graph_pass import RegionPass
from tests.support.harness import compiled, launches, randn, weight
from tests.support.process import Process, without_a_gpu

pytestmark = pytest.mark.core


@dataclass
class Compile:
    passes: int
    hits: int
    misses: int
    specs: list
    bits: list


def layer(x, w, b):
    return (x @ w + b).relu()


def compile_and_run(**options):
    torch._dynamo.reset()
    torch.manual_seed(0)
    counters.clear()
    x, w, b = randn(40, 64), weight(64, 48), randn(48)
    torch._dynamo.mark_dynamic(x, 0)
    spy = mock.patch.object(RegionPass, "__call__", autospec=True, side_effect=RegionPass.__call__)
    with spy as passes, launches() as specs:
        bits = compiled(layer, **options)(x, w, b).view(torch.int16).tolist()
    hits, misses = (counters["inductor"][f"fxgraph_cache_{outcome}"] for outcome in ("hit", "miss"))
    return Compile(passes.call_count, hits, misses, specs, bits)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("inductor_cache")


@pytest.fixture(scope="module")
def first(cache):
    with Process(without_a_gpu(cache)) as process:
        return process.call(compile_and_run)


@pytest.fixture(scope="module")
def second_process(cache, first):
    with Process(without_a_gpu(cache)) as process:
        yield process


def test_a_second_process_hits_and_gets_the_same_bits(first, second_process):
    second = second_process.call(compile_and_run)
    assert (first.passes, first.hits, first.misses) == (1, 0, 1)
    assert (second.passes, second.hits, second.misses) == (0, 1, 0)
    assert [spec.region.kind for spec in second.specs] == ["matmul"]
    assert second.specs == first.specs
    assert second.bits == first.bits


def test_another_claim_misses(second_process):
    second = second_process.call(compile_and_run, claim="faster")
    assert (second.passes, second.hits, second.misses) == (1, 0, 1)


def test_another_target_misses(second_process):
    second = second_process.call(compile_and_run, simulate="a100")
    assert (second.passes, second.hits, second.misses) == (1, 0, 1)
    assert [spec.chip.arch for spec in second.specs] == ["80"]
