"""Changes to an FX graph."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_ext.plan.graph.scratch import Scratch
from inductor_ext.plan.graph.surgery import Surgeon


def test_a_replacement_that_would_close_a_cycle_is_refused():
    module = make_fx(lambda x: x.sin().cos(), tracing_mode="fake")(torch.ones(3))
    _, sine, cosine, _ = module.graph.nodes
    surgeon = Surgeon(module.graph, is_pure=lambda node: node.op == "call_function")
    later = surgeon.call(cosine, torch.ops.aten.neg.default, cosine)
    with pytest.raises(ValueError, match="depends on them"):
        surgeon.replace([sine], [later])


def test_a_scratch_copy_changes_its_graph_only_when_it_is_committed():
    module = make_fx(lambda x: x.sin().cos().exp(), tracing_mode="fake")(torch.ones(3))
    before, scratch = list(module.graph.nodes), Scratch(module.graph)
    x, sine, *_ = scratch.graph.nodes
    surgeon = Surgeon(scratch.graph, is_pure=lambda node: node.op == "call_function")
    surgeon.replace([sine], [surgeon.call(x, torch.ops.aten.neg.default, x)])
    assert list(module.graph.nodes) == before
    assert before[2].args == (before[1],)

    scratch.commit()
    module.graph.lint()
    module.recompile()
    assert torch.equal(module(torch.ones(3)), torch.ones(3).neg().cos().exp())
    assert [node for node in before if node not in module.graph.nodes] == [before[1]]
