"""A run's samples in pytest-benchmark's format, for `pytest-benchmark compare`."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import records

FILE = Path("pytest-benchmark", "0001_cases.json")


def export(folder, seconds):
    """Only if the plugin is installed and there is time. `cases.jsonl` holds the same samples."""
    if not (importlib.util.find_spec("pytest_benchmark") and (folder / records.CASES).exists()):
        return
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(subprocess.TimeoutExpired):
        draft = Path(scratch, FILE.name)
        command = [sys.executable, "-m", "pytest", "benchmarks", f"--out={folder}", "-p", "no:cacheprovider"]
        command += ["-p", "pytest_benchmark.plugin", f"--benchmark-json={draft}", "--benchmark-quiet"]
        command += ["-o", "filterwarnings="]  # The project's filter would import torch, which takes seconds.
        done = subprocess.run(
            command,
            cwd=records.ROOT,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
            timeout=seconds,
            check=False,
        )
        if done.returncode:
            print(f"pytest-benchmark's file was not written:\n{done.stdout}{done.stderr}")
        else:
            records.replace(folder / FILE, draft.read_bytes())
