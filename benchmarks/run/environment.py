"""Where a run's figures come from."""

import functools
import platform
import shutil
import subprocess

import torch
import triton

from benchmarks.records import ROOT
from inductor_ext.measure import device
from inductor_ext.runtime.profile import driver_version
from schedules.target import targets


@functools.cache
def environment():
    return {
        "device": device.name(),
        "driver": driver_version(),
        "cuda": torch.version.cuda,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "python": platform.python_version(),
        "commit": _commit(),
    }


def _commit():
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.strip()


def target_name():
    """None if no target's file describes this GPU."""
    return next((name for name, target in targets().items() if target.is_named_in(device.name())), None)
