"""Models so small that launches are their whole cost."""

import torch
from torch import nn

from inductor_ext.measure import served_attention
from inductor_ext.measure.case import Case

_STEPS = 8


def policy(rows):
    def build():
        layers = nn.Linear(17, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 6)
        return nn.Sequential(*layers)

    return Case(f"policy-{rows}", build, lambda: (torch.randn(rows, 17),), ("small",))


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, inputs, hidden, memory):
        state = (hidden, memory) if isinstance(self.cell, nn.LSTMCell) else hidden
        for each in inputs:
            state = self.cell(each, state)
        return state


def cell(kind, rows):
    def inputs():
        return torch.randn(_STEPS, rows, 128), torch.randn(rows, 256), torch.randn(rows, 256)

    return Case(f"{kind.__name__}-{rows}", lambda: Unrolled(kind(128, 256)), inputs, ("small",))


def delta_step(*inputs):
    """The new state is returned, so that every call has the same old one."""
    state = inputs[-1].clone()
    return served_attention.delta_rule(*inputs[:-1], state), state


DELTA_RULE = Case("delta-rule-16", lambda: delta_step, served_attention.delta_inputs(16))
CASES = (
    policy(1),
    policy(64),
    DELTA_RULE,
    *(cell(kind, rows) for kind in (nn.LSTMCell, nn.GRUCell) for rows in (1, 16)),
)
