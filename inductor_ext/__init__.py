"""A `torch.compile` backend that schedules fused GPU kernels by calculation instead of by timing.

torch.compile(model, backend="inductor_ext")
"""

from importlib.metadata import entry_points

import torch._dynamo

from inductor_ext.errors import SyncError
from inductor_ext.inductor.backend import backend as _backend
from inductor_ext.report.check import check
from inductor_ext.report.explain import explain

__all__ = ["SyncError", "check", "explain"]

if not entry_points(group="torch_dynamo_backends", name="inductor_ext"):
    # A checkout that was never installed has no entry point for torch to find.
    torch._dynamo.register_backend(_backend, name="inductor_ext")
