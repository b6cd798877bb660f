"""What an acceptance program is, and what it takes to pass one."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from tests.acceptance.inputs import GENERATOR

# As a share of the largest finite expected value. Integers and booleans are exact.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Case:
    build: Callable
    kind: str
    source: str | None
    grad: bool
    dynamic: bool | None


def case(kind, source=None, grad=False, dynamic=None):
    return lambda build: Case(build, kind, source, grad, dynamic)


def observe(case, wrap):
    """Everything a caller can see after each call, by label."""
    GENERATOR.manual_seed(zlib.crc32(case.build.__name__.encode()))
    fn, calls = case.build()
    fn, seen = wrap(fn), {}
    for i, args in enumerate(calls):
        outputs = tree_leaves(fn(*args))
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        groups = {"output": outputs, "argument": tensors}
        if case.grad:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
            groups["gradient"] = torch.autograd.grad(outputs, [t for t in tensors if t.requires_grad], seeds)
        for group, values in groups.items():
            seen |= {f"call {i} {group} {j}": t.detach().clone() for j, t in enumerate(values)}
    return seen


def assert_matches_eager(case, backend, options=None):
    """Dtypes, shapes, values, where NaN and inf fall, gradients, and the arguments after each call."""
    expected = observe(case, lambda fn: fn)
    got = observe(case, lambda fn: torch.compile(fn, backend=backend, options=options, dynamic=case.dynamic))
    assert got.keys() == expected.keys(), "different outputs"
    for label, want in expected.items():
        dtype = torch.bfloat16 if case.kind == "autocast" else want.dtype
        finite = want[want.isfinite()]
        scale = finite.abs().max().item() if want.is_floating_point() and finite.numel() else 0
        torch.testing.assert_close(
            got[label],
            want,
            rtol=0,
            atol=TOLERANCE.get(dtype, 0) * scale,
            equal_nan=True,
            msg=f"{label}: {{}}".format,
        )
    if case.kind == "determinism" and options and options.get("batch_invariant"):
        first, *rest = (t[0] for label, t in got.items() if "output" in label)
        assert all(torch.equal(first, row) for row in rest), "row 0 depends on the batch"
