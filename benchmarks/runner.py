"""Run a part under pytest, in a process of its own, within its time."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest

from benchmarks.parts import CALIBRATION
from benchmarks.records import ROOT

DEADLINE_SECONDS = 330
"""No test starts after this, which leaves the last one time to finish."""
LIMIT_SECONDS = 470
"""A part that is still running is killed."""

_MOST_WORKERS = 8


def numerics_arguments(rehearsal):
    arguments = ["tests", "-m", "numerical or gpu"]
    if rehearsal:
        # The test suite runs these in the simulator already. What is left to rehearse is finding them.
        return [*arguments, "--collect-only", "-qq"]
    return [*arguments, "-n", str(min(os.cpu_count(), _MOST_WORKERS))] if _has_plugin("xdist") else arguments


def sanitiser_arguments(rehearsal):
    arguments = ["tests/ir/test_hopper.py", "tests/ir/test_nested.py", "-m", "numerical"]
    return [*arguments, "--collect-only", "-qq"] if rehearsal else arguments


def suite_arguments(parts, out, rehearsal):
    arguments = ["benchmarks", *(f"--part={part}" for part in parts)]
    if parts != [CALIBRATION] and _has_plugin("benchmark", "pytest_benchmark"):
        arguments += ["--benchmark-quiet", f"--benchmark-storage={out}", "--benchmark-save=cases"]
    return [*arguments, "--rehearse"] if rehearsal else arguments


def _has_plugin(name, module=None):
    disabled = f"no:{name}" in os.environ.get("PYTEST_ADDOPTS", "")
    return not disabled and importlib.util.find_spec(module or name) is not None


def run_pytest(arguments, out, rehearsal, sanitise=False):
    """Whether it ended in time and no test failed."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "benchmarks.progress",
        f"--out={out}",
    ]
    command += [f"--deadline={time.time() + DEADLINE_SECONDS}", *arguments]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        if rehearsal:
            variables = {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
        else:
            # Empty caches make compile times true, and keep out what another device's autotuning chose.
            variables = {
                "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
                "TRITON_CACHE_DIR": f"{caches}/triton",
            }
        if sanitise:
            variables |= {"TRITON_INSTRUMENTATION_MODE": "consan", "CUDA_LAUNCH_BLOCKING": "1"}
        status = run_limited(command, os.environ | variables, LIMIT_SECONDS)
    return status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def run_limited(command, environment, limit_seconds):
    """The exit status, or None if time ran out. The compile workers that the command started end with it."""
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return process.wait(limit_seconds)
        except subprocess.TimeoutExpired:
            print(f"\nKilled after {limit_seconds} s. The results so far are kept.", flush=True)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
