"""`inductor_config` inside someone else's compile."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from inductor_ext import inductor_config
from tests.support.harness import OPTIONS, assert_accurate, in_float64, launches, randn, weight

pytestmark = pytest.mark.core


def layer(x, w):
    return (x @ w).relu()


class Replace(CustomGraphPass):
    def __init__(self, name):
        self.name = name

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = getattr(torch.ops.aten, self.name).default

    def uuid(self):
        return self.name


def kernels_of(config, args):
    torch._dynamo.reset()
    with launches() as seen:
        result = torch.compile(layer, options=config)(*args)
    return result, [spec.name.rpartition("_")[0] for spec in seen]


def test_it_runs_our_kernels_and_caches_by_its_options():
    args = randn(24, 64), weight(64, 40)
    config = pickle.loads(pickle.dumps(copy.deepcopy(inductor_config(OPTIONS))))
    result, names = kernels_of(config, args)
    assert names == ["matmul_relu"]
    assert_accurate(result, layer(*args), in_float64(layer, args))
    counters.clear()
    assert kernels_of(inductor_config(OPTIONS), args)[1] == names
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    torch._dynamo.reset()
    with launches() as seen:
        torch.compile(layer, options=inductor_config(OPTIONS | {"dependent_launch": False}))(*args)
    assert not seen[0].options.dependent_launch


def test_their_pass_runs_first_and_is_part_of_the_key():
    args = randn(24, 64), weight(64, 40)
    given = inductor_config(OPTIONS | {"post_grad_custom_pre_pass": Replace("tanh")})
    with torch._inductor.config.patch(post_grad_custom_pre_pass=Replace("sigmoid")):
        ambient = inductor_config(OPTIONS)
    assert kernels_of(given, args)[1] == ["matmul_tanh"]
    assert kernels_of(ambient, args)[1] == ["matmul_sigmoid"]


def test_a_bad_option_is_named_at_once():
    with pytest.raises(ValueError, match="did you mean 'claim'"):
        inductor_config({"clam": "all"})
