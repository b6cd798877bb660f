"""Set the default decision for each layer beside recorded cuBLAS timings. It needs no GPU.

Our side is predicted, and counts as no faster than the recorded products.
Inductor's is the recorded products and a pointwise kernel of an assumed speed.
A ratio is Inductor's time over that of what we decided, so below 1 is a loss.
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import inductor_ext
from benchmarks.fitting.timings import read
from inductor_ext.measure.programs import gated
from schedules.target import target_named

LEAST_RATIO = 0.97

_POINTWISE_US, _POINTWISE_H100_BYTES_PER_US = 2.0, 2.9e6
_ITEM_BYTES = 2
_ROWS = (1, 16, 64, 128, 256, 512, 1024, 4096)
_WEIGHTS = ((1536, 512), (4096, 1024), (4096, 4096), (2048, 8192), (12288, 4096))

Recorded = Mapping[tuple[int, int, int], float]
"""The library's microseconds, by M, N and K."""


def linear_gelu(x, weight):
    return F.gelu(F.linear(x, weight))


@dataclass(frozen=True)
class Layer:
    function: Callable[..., torch.Tensor]
    products: int
    """How many weights of N×K it has. Inductor's pointwise kernel reads as many tensors, and writes one."""


LAYERS = (Layer(linear_gelu, 1), Layer(gated, 2))


@dataclass(frozen=True)
class Decision:
    layer: Layer
    sizes: tuple[int, int, int]
    taken: int
    """How many of the layer's products we compute."""
    decided_us: float
    """Our kernels as predicted, and what is left to Inductor as recorded."""
    inductors_us: float

    @property
    def ratio(self) -> float:
        return self.inductors_us / self.decided_us

    def __str__(self) -> str:
        what = {0: "declined", self.layer.products: "taken"}.get(self.taken, "partly taken")
        sizes = "x".join(map(str, self.sizes))
        times = f"{self.inductors_us:14.1f}{self.decided_us:14.1f}{self.ratio:8.2f}"
        return f"{self.layer.function.__name__:13}{sizes:18}{what:13}{times}"


def pointwise_us(moved_bytes: int, target: str) -> float:
    """Inductor's kernel on an H100. On another GPU it reaches the same share of the peak bandwidth."""
    scale = target_named(target).rates.dram_gb_per_s / target_named("h100").rates.dram_gb_per_s
    return _POINTWISE_US + moved_bytes / (_POINTWISE_H100_BYTES_PER_US * scale)


def decide(layer: Layer, sizes: tuple[int, int, int], library_us: float, target: str) -> Decision:
    m, n, k = sizes
    shapes = [(m, k), *[(n, k)] * layer.products]
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    report = inductor_ext.explain(layer.function, tensors, target=target)

    activation_us = pointwise_us((layer.products + 1) * m * n * _ITEM_BYTES, target)
    left = len(report.declined)
    ours_us = sum(kernel.predicted_us for kernel in report.kernels)
    decided_us = max(ours_us, (layer.products - left) * library_us) + left * library_us
    if left == layer.products:
        decided_us += activation_us
    return Decision(
        layer, sizes, layer.products - left, decided_us, layer.products * library_us + activation_us
    )


def decisions(recorded: Recorded, sizes: Sequence[tuple[int, int, int]], target: str) -> Iterator[Decision]:
    for layer, each in itertools.product(LAYERS, sizes):
        yield decide(layer, each, recorded[each], target)


def read_recorded(file: Path, target: str) -> Recorded:
    return {
        (each.problem.m, each.problem.n, each.problem.k): each.us
        for each in read([file]).get(target, ())
        if each.is_library and not each.alone
    }


def _weight(text: str) -> tuple[int, int]:
    n, _, k = text.partition("x")
    if not (n.isdigit() and k.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x1024")
    return int(n), int(k)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decisions", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="a .csv[.gz] of gpu, dtype, m, n, k and us")
    parser.add_argument("--target", default="h100", help="default: h100")
    parser.add_argument("--rows", nargs="+", type=int, default=_ROWS, metavar="M")
    parser.add_argument("--weights", nargs="+", type=_weight, default=_WEIGHTS, metavar="NxK")
    arguments = parser.parse_args(argv)
    try:
        recorded = read_recorded(arguments.file, arguments.target)
    except ValueError as error:
        parser.error(str(error))
    wanted = [(m, *weight) for weight, m in itertools.product(arguments.weights, arguments.rows)]
    if not (sizes := [each for each in wanted if each in recorded]):
        parser.error(f"{arguments.file} holds none of these sizes for {arguments.target}")
    if len(sizes) < len(wanted):
        print(f"Left out: {len(wanted) - len(sizes)} sizes that were not recorded.")

    print(f"{'layer':13}{'MxNxK':18}{'decision':13}{'Inductor, us':>14}{'decided, us':>14}{'ratio':>8}")
    made = []
    for decision in decisions(recorded, sizes, arguments.target):
        print(decision, flush=True)
        made.append(decision)
    taken = [each.ratio for each in made if each.taken]
    losses = sum(ratio < LEAST_RATIO for ratio in taken)
    lowest = f", the lowest at a predicted {min(taken):.2f}x" if taken else ""
    print(f"{len(taken)} of {len(made)} layers are taken{lowest}. {losses} are below {LEAST_RATIO}x.")
    print(f"Over all of them the geometric mean is {statistics.geometric_mean(x.ratio for x in made):.3f}x.")
    return 1 if losses else 0


if __name__ == "__main__":
    sys.exit(main())
