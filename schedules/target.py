"""What a GPU offers: its limits, its matrix instructions and its rates. The figures are in `targets/`."""

import functools
import tomllib
from dataclasses import dataclass, replace
from importlib import resources


@dataclass(frozen=True)
class Chip:
    """The limits that a device reports about itself."""

    name: str
    backend: str
    arch: str
    multiprocessors: int
    warp_size: int
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int
    registers_per_multiprocessor: int
    threads_per_multiprocessor: int
    l2_bytes: int

    def registers_per_thread(self, warps: int) -> int:
        addressable = 255 if self.backend == "cuda" else 512
        return min(addressable, self.registers_per_multiprocessor // (warps * self.warp_size))


@dataclass(frozen=True)
class Instruction:
    """One way to multiply tiles."""

    name: str
    dtypes: tuple[str, ...]
    shape: tuple[int, int, int]
    """The smallest (m, n, k) that it multiplies."""
    warps: int
    """How many warps issue it together."""
    tflops: float
    """The whole chip's peak."""
    accumulators: int
    """How many results a thread should hold before the tile is spread over more warps."""
    largest_tile: tuple[int, int]
    asynchronous: bool = False
    """Reads its operands from shared memory while the warps run on, which occupies one more stage."""


@dataclass(frozen=True)
class Rates:
    dram_gb_per_s: float
    l2_gb_per_s_per_multiprocessor: float
    load_latency_us: float
    launch_us: float
    """What one more kernel costs on the device, however little it does."""


@dataclass(frozen=True)
class Target:
    chip: Chip
    instructions: tuple[Instruction, ...]
    """The fastest first."""
    rates: Rates


class UnsupportedChip(ValueError):
    """No target is close enough to this device."""


@functools.cache
def targets() -> dict[str, Target]:
    files = sorted((resources.files(__package__) / "targets").iterdir(), key=lambda file: file.name)
    parsed = [_parse(file.read_text(encoding="utf-8")) for file in files]
    return {target.chip.name: target for target in parsed}


def _parse(text: str) -> Target:
    table = tomllib.loads(text)
    instructions = []
    for row in table["instructions"]:
        lists = {key: tuple(value) for key, value in row.items() if isinstance(value, list)}
        instructions.append(Instruction(**row | lists))
    return Target(Chip(**table["chip"]), tuple(instructions), Rates(**table["rates"]))


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name not in targets():
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(targets())}")
    return targets()[name]


@functools.cache
def target_for(chip: Chip) -> Target:
    """A device's own limits, with the instructions and rates of the nearest target."""
    if chip.backend == "cuda" and int(chip.arch) < 80:
        raise UnsupportedChip(f"{chip.name} is sm_{chip.arch}, and the kernels need sm_80 or later")
    if chip.backend == "hip" and not chip.arch.startswith(("gfx94", "gfx95")):
        raise UnsupportedChip(f"{chip.name} is {chip.arch}, and the kernels need gfx942 or gfx950")

    def distance(known: Target) -> tuple[int, bool]:
        generations = abs(int(known.chip.arch) - int(chip.arch)) if chip.backend == "cuda" else 0
        return generations, known.chip.name not in chip.name.lower().replace(" ", "")

    nearest = min((known for known in targets().values() if known.chip.backend == chip.backend), key=distance)
    scale = chip.multiprocessors / nearest.chip.multiprocessors
    instructions = tuple(replace(each, tflops=each.tflops * scale) for each in nearest.instructions)
    return Target(chip, instructions, nearest.rates)
