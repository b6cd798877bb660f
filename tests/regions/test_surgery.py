"""Changes to an FX graph."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_ext.regions.surgery import Surgeon


def test_a_replacement_that_would_close_a_cycle_is_refused_and_can_be_undone():
    module = make_fx(lambda x: x.sin().cos(), tracing_mode="fake")(torch.ones(3))
    _, sine, cosine, _ = module.graph.nodes
    surgeon = Surgeon(module.graph, is_pure=lambda node: node.op == "call_function")
    later = surgeon.call(cosine, torch.ops.aten.neg.default, cosine)
    with pytest.raises(ValueError, match="depends on them"):
        surgeon.replace([sine], [later])
    surgeon.undo()
    module.recompile()
    assert torch.equal(module(torch.ones(3)), torch.ones(3).sin().cos())
