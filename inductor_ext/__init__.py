"""A `torch.compile` backend that schedules fused GPU kernels by calculation instead of by timing.

torch.compile(model, backend="inductor_ext")
"""

import importlib
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import torch._dynamo

from inductor_ext.errors import SyncError
from inductor_ext.inductor.backend import backend as _backend
from inductor_ext.inductor.backend import inductor_config
from inductor_ext.inductor.enabling import enable

if TYPE_CHECKING:
    from inductor_ext.report.check import check
    from inductor_ext.report.explain import explain

__all__ = ["SyncError", "check", "enable", "explain", "inductor_config"]

if not entry_points(group="torch_dynamo_backends", name="inductor_ext"):
    # A checkout that was never installed has no entry point for torch to find.
    torch._dynamo.register_backend(_backend, name="inductor_ext")


def __getattr__(name: str) -> Any:
    """These import torch's insides. The backend has to load even where those have moved."""
    if name in ("check", "explain"):
        return getattr(importlib.import_module(f"inductor_ext.report.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
