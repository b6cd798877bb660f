"""Run a generated program on the virtual GPU, beside eager and float64."""

import traceback
import warnings
from dataclasses import dataclass

import torch

from inductor_ext.errors import BuildWarning
from inductor_ext.measure.accuracy import Float64Products
from tests.virtual_gpu import gpu

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


@dataclass(frozen=True)
class Outcome:
    fault: str | None
    ours: int = 0
    """How many of the launches were our kernels."""
    launches: int = 0


@dataclass(frozen=True)
class Verdict:
    backend: Outcome
    inductor: Outcome | None
    """Stock Inductor's, where the backend was at fault or a comparison was asked for."""

    @property
    def shared(self):
        return bool(self.backend.fault and self.inductor.fault)

    @property
    def mismatch(self):
        return bool(self.backend.fault and not self.inductor.fault)


def judge(source, compare=False, options=None):
    backend = gpu.call(_outcome, source, "inductor_ext", options or {})
    inductor = gpu.call(_outcome, source, "inductor", {}) if backend.fault or compare else None
    return Verdict(backend, inductor)


def as_script(source):
    """A program that judges itself when it is saved and run with the checkout on `PYTHONPATH`."""
    return (
        f'{source}\n\nif __name__ == "__main__":\n'
        "    from pathlib import Path\n\n    from tests.fuzz.judge import judge\n\n"
        "    print(judge(Path(__file__).read_text(), compare=True))\n"
    )


def _outcome(source, backend, options):
    scope, wide = _load(source), _load(source)
    wide.update(dict.fromkeys((*_FLOATS, "E4M3"), torch.float64))
    options = scope["OPTIONS"] | options if backend == "inductor_ext" else None
    compiled = torch.compile(scope["program"], backend=backend, options=options, dynamic=scope["DYNAMIC"])
    eps = max(torch.finfo(dtype).eps for dtype in _precisions(source))
    if scope["TIES_MAY_FLIP"]:  # A cast that the reference keeps rounds a few computed numbers the other way.
        eps = max(eps, torch.finfo(torch.float16).eps / 4)
    fault = None
    calls = [(n, False) for n in scope["SIZES"]] + [(scope["SIZES"][0], True)] * bool(scope["OVERLAP"])
    capturing = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with gpu.recording() as recorded, warnings.catch_warnings(), capturing:
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", BuildWarning)
        for call in calls:
            try:
                with Float64Products():
                    eager, exact = _call(scope["program"], scope, *call), _call(wide["program"], wide, *call)
            except (RuntimeError, IndexError, ValueError) as error:
                if isinstance(error, NotImplementedError) and "virtual GPU" in str(error):
                    raise
                continue  # The program was written for its first size, and need not hold for another.
            try:
                fault = first_fault(_call(compiled, scope, *call), eager, exact, eps)
            except Exception as error:
                fault = "".join(traceback.format_exception_only(error)).strip()[:600]
            if fault:
                fault = f"n={call[0]}{', overlapping' * call[1]}: {fault}"
                break
    return Outcome(fault, sum(each.kind == "ours" for each in recorded.launches), len(recorded.launches))


def _load(source):
    scope = {}  # Given a `__name__`, Dynamo would try to import that module.
    exec(source, scope)
    return scope


def _precisions(source):
    body = source[source.index("def inputs") :]
    return [torch.float32, *(dtype for name, dtype in _FLOATS.items() if name in body)]


def _call(program, scope, n, overlapping):
    """Everything that a call shows: its outputs, its inputs afterwards, and their gradients."""
    torch.manual_seed(0)
    with torch.device(scope["DEVICE"]):
        inputs = scope["inputs"](n)
    if overlapping:
        view, base = scope["OVERLAP"]
        inputs[view] = inputs[base][: len(inputs[view])]
    named = {f"x{i}": x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    leaves = {name: x.requires_grad_() for name, x in named.items() if _learns(name, x, scope)}
    outputs = program(*inputs)
    seen = {f"output {i}": each for i, each in enumerate(outputs)}
    seen |= {f"input {name}": each for name, each in named.items()}
    for name in scope["WRITTEN_LATER"]:
        named[name].neg_()
    if ends := [each for each in outputs if each.requires_grad]:
        seeds = [torch.randint(-4, 5, each.shape).to(each) / 4 for each in ends]
        gradients = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True)
        seen |= {f"gradient of {name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: each.detach() for name, each in seen.items()}


def _learns(name, x, scope):
    return (
        scope["GRADIENTS"] and name not in scope["FROZEN"] and x.is_floating_point() and x.element_size() > 1
    )


def first_fault(got, eager, exact, eps):
    for name, theirs in eager.items():
        ours = got[name]
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{name} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        if fault := _value_fault(ours.cpu(), theirs.cpu(), exact[name].cpu(), eps):
            return f"{name} {fault}"
    for name, theirs in eager.items():
        ours = got[name]
        if name.startswith("output") and _strides(ours) != _strides(theirs):
            return f"{name} has strides {ours.stride()}, not {theirs.stride()}"
    return None


def _strides(x):
    return [stride for stride, extent in zip(x.stride(), x.shape, strict=True) if extent > 1 and x.numel()]


def _value_fault(ours, theirs, truth, eps):
    """Looser than the project's bound, since the error of a few elements is a matter of luck."""
    if not ours.is_floating_point():
        return None if torch.equal(ours, theirs) else f"differs in {int((ours != theirs).sum())} elements"
    ours, theirs, truth = ours.double(), theirs.double(), truth.double()
    finite = theirs.isfinite() & truth.isfinite()
    error, eagers = ((each - truth)[finite].norm().item() for each in (ours, theirs))
    size = truth[finite].norm().item() + int(finite.sum()) ** 0.5
    if not error <= 3 * eagers + max(2 * eps, 2e-5) * size:
        return f"has an error of {error:.3g}, against eager's {eagers:.3g}, in a norm of {size:.3g}"
    if (ours.isfinite() & ~theirs.isfinite() & ~truth.isfinite()).any():
        return "is finite where eager's is not"
    return None
