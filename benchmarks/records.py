"""A run's folder: files of JSON lines, each line written as soon as it is known."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
"""Runs on real hardware, and nothing else."""

FILES = CASES, TESTS, CALIBRATION = "cases.jsonl", "tests.jsonl", "calibration.jsonl"
MODES = CUDA_GRAPH, NO_GRAPH = "cuda-graph", "no-graph"


def append(file, *lines):
    earlier = file.read_bytes() if file.exists() else b""
    replace(file, earlier + "".join(json.dumps(line) + "\n" for line in lines).encode())


def replace(file, content):
    """By renaming, so that the file is whole whenever the process is killed."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name("draft.tmp")
    draft.write_bytes(content)
    draft.replace(file)


def read(file):
    return (
        [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()] if file.exists() else []
    )
