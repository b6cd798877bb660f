"""What a GPU offers: its limits, its matrix instructions and its rates. The figures are in `targets/`."""

import functools
import re
from collections.abc import Set
from dataclasses import dataclass, replace
from importlib import resources
from importlib.resources.abc import Traversable

from schedules.loading.files import Table, read_folder
from schedules.loading.records import Chip, Instruction, Rates

_OTHER_EDITIONS = re.compile(r"\b(pcie|nvl|mig|laptop|d|40gb)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Calibration:
    """What `inductor-ext calibrate` found on one GPU."""

    constants: tuple[tuple[str, float], ...] = ()
    """Those of `Rates` that its timings constrain."""
    barred: tuple[tuple[str, ...], ...] = ()
    """For each form of kernel that failed, its traits. No kernel that has all of them is used."""
    trusted: tuple[str, ...] = ()
    """What is otherwise used only on request, and passed and won there: strategies, and `split_float32`."""


@dataclass(frozen=True)
class Target:
    chip: Chip
    instructions: tuple[Instruction, ...]
    """The fastest first."""
    rates: Rates
    fitted: bool = False
    """Whether the rates were fitted to timings of this model of GPU."""
    calibration: Calibration | None = None

    def calibrated(self, calibration: Calibration | None) -> "Target":
        if calibration is None:
            return self
        rates = replace(self.rates, **dict(calibration.constants))
        return Target(self.chip, self.instructions, rates, self.fitted or rates != self.rates, calibration)

    def instructions_for(self, dtype: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if dtype in instruction.dtypes]

    def trusts(self, strategy: str) -> bool:
        return self.calibration is not None and strategy in self.calibration.trusted

    def bars(self, traits: Set[str]) -> tuple[str, ...] | None:
        """The traits of a form that failed on this GPU, if a kernel with these would have that form."""
        barred = self.calibration.barred if self.calibration else ()
        return next((form for form in barred if traits >= set(form)), None)

    def describes(self, device_name: str) -> bool:
        """An H100 PCIe is named after the h100, but has fewer multiprocessors and slower memory."""
        return self.is_named_in(device_name) and not _OTHER_EDITIONS.search(device_name)

    def is_named_in(self, device_name: str) -> bool:
        """A GeForce RTX 4090 names the rtx4090, and an RTX A1000 does not name the a100."""
        return (
            re.search(" ?".join(map(re.escape, self.chip.name.lower())) + r"(?!\d)", device_name.lower())
            is not None
        )


class UnsupportedChip(ValueError):
    """No target is close enough to this device."""


@functools.cache
def targets() -> dict[str, Target]:
    return targets_in(resources.files(__package__) / "targets")


def targets_in(folder: Traversable) -> dict[str, Target]:
    """Raises `TargetFileError` if one of the folder's files is wrong."""
    tables = read_folder(folder)
    return {name: _target(table) for name, table in tables.items()}


def _target(table: Table) -> Target:
    instructions = []
    for row in table["instructions"]:
        lists = {key: tuple(value) for key, value in row.items() if isinstance(value, list)}
        instructions.append(Instruction(**row | lists))
    return Target(Chip(**table["chip"]), tuple(instructions), Rates(**table["rates"]), "fitted" in table)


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
        return generations, not known.is_named_in(chip.name)

    nearest = min((known for known in targets().values() if known.chip.backend == chip.backend), key=distance)
    scale = chip.multiprocessors / nearest.chip.multiprocessors
    able = (x for x in nearest.instructions if chip.converts_float8 or "float8_e4m3fn" not in x.dtypes)
    instructions = tuple(replace(each, tflops=each.tflops * scale) for each in able)
    return Target(chip, instructions, nearest.rates, nearest.fitted and nearest.describes(chip.name))
