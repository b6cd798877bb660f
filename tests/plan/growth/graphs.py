"""Graphs of ATen's ops on fake tensors, with no compiler around them."""

from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_ext.fx.nodes import op_name
from inductor_ext.plan.growth.fusion import Fusion


class Traced:
    def __init__(self, fn, *args):
        self.graph = make_fx(fn, core_aten_decompositions(), tracing_mode="fake")(*args).graph
        self.fusion = Fusion(self.graph, rounds_every_op=False, apart=(), frugal=True)

    def all(self, name):
        return [node for node in self.graph.nodes if op_name(node) == name]

    def __getitem__(self, name):
        return self.all(name)[0]


def names(nodes):
    return [op_name(node) for node in sorted(nodes)]
