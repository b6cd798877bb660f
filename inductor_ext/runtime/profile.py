"""The file in which `inductor-ext calibrate` keeps what it found, and how the backend finds it again."""

import dataclasses
import difflib
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydantic
import torch
import triton

from inductor_ext.errors import ProfileWarning
from inductor_ext.runtime.traits import TRAITS
from schedules.loading.validation import problems_in_rates
from schedules.main_loops import MAIN_LOOPS
from schedules.target import Calibration

FORMAT = 1
_ON_REQUEST = {*(name for name, loop in MAIN_LOOPS.items() if loop.by_hand), "warps", "split_float32"}
VARIABLE = "INDUCTOR_EXT_PROFILE"
"""Names the profile's file, or a folder for the profiles of several GPUs. If it is empty, none is used."""


@dataclass(frozen=True)
class Machine:
    """All that a profile's findings depend on."""

    gpu: str
    driver: str
    torch: str
    triton: str


@dataclass(frozen=True)
class Verdict:
    """On one form of kernel."""

    outcome: Literal["passed", "failed", "not checked"]
    traits: tuple[str, ...]
    detail: str = ""


@dataclass(frozen=True)
class Profile:
    machine: Machine
    constants: dict[str, float]
    forms: dict[str, Verdict]
    trusted: tuple[str, ...]

    @property
    def calibration(self) -> Calibration:
        barred = (verdict.traits for verdict in self.forms.values() if verdict.outcome == "failed")
        return Calibration(tuple(sorted(self.constants.items())), tuple(barred), self.trusted)


def machine_with(gpu: str) -> Machine:
    return Machine(gpu, driver_version(), str(torch.__version__), triton.__version__)


@functools.cache
def driver_version() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown"
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return "unknown" if done.returncode else done.stdout.partition("\n")[0]


def place() -> Path | None:
    """The profile's file, or the folder that holds one for each GPU."""
    if VARIABLE in os.environ:
        return Path(os.environ[VARIABLE]).expanduser() if os.environ[VARIABLE] else None
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inductor_ext")


def warn_if_missing() -> None:
    if VARIABLE in os.environ and (path := place()) and not path.exists():
        _refuse(path, f"that {VARIABLE} names does not exist")


def path_for(gpu: str) -> Path | None:
    where = place()
    if where and (where.is_dir() or not (where.suffix or where.exists())):
        return where / (re.sub(r"\W+", "-", gpu.lower()) + ".json")
    return where


def write(profile: Profile, path: Path) -> None:
    """By renaming, so that a reader sees the old file or the new one."""
    text = json.dumps({"format": FORMAT, **dataclasses.asdict(profile)}, indent=2) + "\n"
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, path.name).write_text(text, "utf-8")
        Path(scratch, path.name).replace(path)


def read(path: Path) -> Profile | None:
    """None if there is no file, or if it cannot be used, which gives one warning."""
    try:
        return _parsed(path, path.read_bytes())
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            _refuse(path, f"cannot be read ({error.strerror})")
        return None


def calibration_in(profile: Profile, path: Path, wanted: Machine) -> Calibration | None:
    """None, with one warning, unless the profile was made on such a machine."""
    made, here = dataclasses.asdict(profile.machine), dataclasses.asdict(wanted)
    if others := [f"{key} {made[key]}, not {here[key]}" for key in made if made[key] != here[key]]:
        _refuse(path, f"was made for {'; '.join(others)}")
        return None
    return profile.calibration


@functools.cache
def _parsed(path: Path, content: bytes) -> Profile | None:
    try:
        fields = json.loads(content)
        version = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT:
            _refuse(path, f"has the newer format {version}, and this release reads format {FORMAT}")
            return None
        if version != FORMAT:
            raise ValueError("it names no format")
        profile = pydantic.TypeAdapter(Profile).validate_python(fields)
        problems = problems_in_rates(profile.constants)
        problems += [f"forms.{name} has no traits" for name, x in profile.forms.items() if not x.traits]
        problems += [
            f"forms.{name}: {x!r} is no trait; did you mean {near!r}?"
            for name, verdict in profile.forms.items()
            for x in verdict.traits
            if x not in TRAITS
            for near in difflib.get_close_matches(x, TRAITS, 1, 0)
        ]
        problems += [
            f"trusted.{i}: {x!r} is unknown" for i, x in enumerate(profile.trusted) if x not in _ON_REQUEST
        ]
    except pydantic.ValidationError as error:
        problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    except (ValueError, RecursionError) as error:
        problems = [str(error)]
    if problems:
        _refuse(path, f"is damaged ({problems[0]})")
        return None
    return profile


@functools.cache
def _refuse(path: Path, cause: str) -> None:
    message = f"the profile {path} {cause}, so the defaults are used; inductor-ext calibrate makes a new one"
    warnings.warn(message, ProfileWarning, stacklevel=2)
