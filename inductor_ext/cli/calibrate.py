"""`inductor-ext calibrate`: check and time the kernels on this GPU, and save a profile for the backend."""

import collections
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from inductor_ext.calibrate.calibration import Agenda, Findings, calibrate
from inductor_ext.cli.models import BadInput
from inductor_ext.measure.bench import Bench
from inductor_ext.runtime import profile
from inductor_ext.runtime.devices import chip_of
from schedules.target import Target, UnsupportedChip, target_for

_MOST_WORKERS, _BYTES_PER_WORKER = 8, 4 << 30
_SHOWN_CONSTANTS = ("launch_us", "dram_share", "sustained_share", "pointers_speed_share", "tma_speed_share")


def command(minutes: float) -> int:
    """Returns the exit status: 1 if a form failed, or if nothing could be fitted."""
    if not torch.cuda.is_available():
        raise BadInput("calibrate measures on a GPU, and torch finds none")
    try:
        target = target_for(chip_of(torch.device("cuda")))
    except UnsupportedChip as error:
        raise BadInput(str(error)) from None
    free_bytes, _ = torch.cuda.mem_get_info()
    workers = min(len(os.sched_getaffinity(0)), free_bytes // _BYTES_PER_WORKER, _MOST_WORKERS)
    return run(target, Bench(), Agenda(max(workers, 1), 60 * minutes))


def run(target: Target, bench: Bench, agenda: Agenda) -> int:
    path = _writable_path(target.chip.name)
    print(f"Calibrating {target.chip.name}. Other work on this GPU would spoil the timings.", flush=True)
    with tqdm(total=len(agenda.forms) + len(agenda.cases), unit="job") as bar:

        def on_done(name: str) -> None:
            bar.set_postfix_str(name, refresh=False)
            bar.update()

        findings = calibrate(target, bench, agenda, on_done)
    _print(findings, target)
    outcomes = {verdict.outcome for verdict in findings.profile.forms.values()}
    if outcomes <= {"not checked"}:
        raise BadInput("no form could be checked, so no profile was written")
    found, earlier = findings.profile, profile.read(path)
    if not found.constants and earlier and earlier.machine == found.machine:
        found = replace(found, constants=earlier.constants)
    profile.write(found, path)
    print(f"The profile is {path}. The backend will find it by itself.")
    return 1 if "failed" in outcomes or not findings.profile.constants else 0


def _writable_path(gpu: str) -> Path:
    """Found out before the minutes of work, and not after them."""
    if not (path := profile.path_for(gpu)):
        raise BadInput(f"{profile.VARIABLE} is empty, so there is nowhere to put a profile")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; set {profile.VARIABLE}") from None
    return path


def _print(findings: Findings, target: Target) -> None:
    found = findings.profile
    counts = collections.Counter(verdict.outcome for verdict in found.forms.values())
    print("Forms of kernel: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    for name, verdict in found.forms.items():
        if verdict.outcome != "passed":
            outcome = "FAILED, and will not be used" if verdict.outcome == "failed" else verdict.outcome
            print(f"  {name}: {outcome} ({verdict.detail})")
    for name, trouble in findings.troubles.items():
        print(f"  {name}: not timed ({trouble})")
    if found.constants:
        print(f"Fitted {len(found.constants)} constants to {len(findings.timings)} timings")
    else:
        print("Too few cases were timed, so the constants stay as they were; --minutes gives more time")
    for name in filter(found.constants.__contains__, _SHOWN_CONSTANTS):
        print(f"  {name:<22}{found.constants[name]:<8.3g}(default {getattr(target.rates, name):.3g})")
    print(f"Now used by default, since they passed and won: {', '.join(found.trusted) or 'none'}")
