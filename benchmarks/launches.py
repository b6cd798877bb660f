"""Count the launches of Hugging Face's models on the virtual H100, and check their results.

python -m benchmarks.launches [LLaMA BERT ...] [--mode training] [--layers 2] [--verbose]
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from benchmarks.architectures import ARCHITECTURES, Inputs, in_dtype
from inductor_ext.measure.accuracy import Errors, errors
from tests.virtual_gpu import gpu
from tests.virtual_gpu.recording import Launch


@dataclass(frozen=True)
class Mode:
    trains: bool
    autocast: bool
    """Float32 weights under bfloat16 autocast. Otherwise the weights are bfloat16."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else torch.bfloat16


MODES = {
    "inference": Mode(trains=False, autocast=False),
    "inference-autocast": Mode(trains=False, autocast=True),
    "training": Mode(trains=True, autocast=False),
    "training-autocast": Mode(trains=True, autocast=True),
}


@dataclass(frozen=True)
class Outcome:
    results: dict[str, torch.Tensor]
    """The last hidden state, and each parameter's gradient."""
    saved_bytes: int
    """Kept for the backward pass, other than the parameters."""


@dataclass(frozen=True)
class Comparison:
    ours: list[Launch]
    inductors: list[Launch]
    saved_bytes: int
    inductors_saved_bytes: int
    errors: dict[str, Errors]

    @property
    def inaccurate(self) -> dict[str, Errors]:
        return {name: each for name, each in self.errors.items() if not each.acceptable}


def compare(architecture: str, mode: str, layers: int = 1) -> Comparison:
    return gpu.call(_compare, architecture, MODES[mode], layers)


def _compare(architecture: str, mode: Mode, layers: int) -> Comparison:
    model, inputs = ARCHITECTURES[architecture].build(mode.dtype, layers, "cuda")
    with gpu.recording() as ours:
        got = _step(model, inputs, mode, "inductor_ext")
    torch._dynamo.reset()
    # Only its launches are wanted, and emulating them is slow.
    with gpu.recording() as inductors, gpu.counting_only():
        stock = _step(model, inputs, mode, "inductor")
    eager = _step(model, inputs, mode).results
    exact = _step(model.double(), in_dtype(inputs, torch.float64), Mode(mode.trains, autocast=False)).results
    found = {name: errors(got.results[name], eager[name], exact[name]) for name in exact}
    return Comparison(ours.launches, inductors.launches, got.saved_bytes, stock.saved_bytes, found)


def _step(model: torch.nn.Module, inputs: Inputs, mode: Mode, backend: str | None = None) -> Outcome:
    def forward(inputs: Inputs) -> torch.Tensor:
        return model(**inputs).last_hidden_state

    # Launches outside a graph would go uncounted.
    run = torch.compile(forward, backend=backend, fullgraph=True) if backend else forward
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=mode.autocast)
    with torch.set_grad_enabled(mode.trains), autocast, _saved_storages() as saved:
        output = run(inputs)
    results = {"output": output.detach()}
    if mode.trains:
        # Exact in every dtype, so that the float64 reference gets the same one.
        seed = torch.randint(-4, 5, output.shape, generator=torch.Generator().manual_seed(0)).to(output) / 4
        parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        gradients = torch.autograd.grad(output, list(parameters.values()), seed, allow_unused=True)
        results |= {name: each for name, each in zip(parameters, gradients, strict=True) if each is not None}
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return Outcome(results, sum(saved.values()))


@contextlib.contextmanager
def _saved_storages() -> Iterator[dict[int, int]]:
    """The size of each storage that autograd keeps, by its address."""
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def _faults(comparison: Comparison) -> Iterator[str]:
    for name, each in comparison.inaccurate.items():
        yield f"{name} is off by {each.against_float64:.3g}, and eager by {each.eager_against_float64:.3g}"
    if len(comparison.ours) >= len(comparison.inductors):
        yield "it makes no fewer launches than Inductor"
    if comparison.saved_bytes > comparison.inductors_saved_bytes:
        yield f"it saves {comparison.saved_bytes} bytes, and Inductor {comparison.inductors_saved_bytes}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.launches", description=__doc__.splitlines()[0])
    parser.add_argument("architectures", nargs="*", help=f"of {', '.join(ARCHITECTURES)}; by default, all")
    parser.add_argument("--mode", action="append", choices=list(MODES), help="by default, all of them")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="list each launch of our backend's")
    args = parser.parse_args(argv)
    if unknown := set(args.architectures) - set(ARCHITECTURES):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(ARCHITECTURES)}")
    modes, faults = args.mode or list(MODES), []
    print("Launches on a virtual H100, ours / Inductor's. Nothing ran on a GPU.\n")
    print(f"| model | {' | '.join(modes)} | worst error, in eager's |\n|{' --- |' * (len(modes) + 2)}")
    for architecture in args.architectures or ARCHITECTURES:
        row = {mode: compare(architecture, mode, args.layers) for mode in modes}
        counts = " | ".join(f"{len(each.ours)} / {len(each.inductors)}" for each in row.values())
        found = (x for each in row.values() for x in each.errors.values() if x.eager_against_float64)
        worst = max(x.against_float64 / x.eager_against_float64 for x in found)
        print(f"| {architecture} | {counts} | {worst:.2f}× |", flush=True)
        for mode, each in row.items():
            faults += (f"{architecture}, {mode}: {fault}" for fault in _faults(each))
            for launch in each.ours if args.verbose else ():
                print(f"    {mode}: {launch.kind} {launch.name}", file=sys.stderr)
    for fault in faults:
        print(fault, file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
