"""A run's folder: files of JSON lines, each line written as soon as it is known."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
"""Runs on real hardware, and nothing else."""

CASES, TESTS, CALIBRATION = "cases.jsonl", "tests.jsonl", "calibration.jsonl"
MODES = CUDA_GRAPH, NO_GRAPH = "cuda-graph", "no-graph"


def append(file, record):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(record) + "\n")


def read(file):
    return (
        [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()] if file.exists() else []
    )


def outcomes(*folders):
    """The last word on each test."""
    return {line["test"]: line["outcome"] for folder in folders for line in read(folder / TESTS)}
