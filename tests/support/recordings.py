"""Samples of NVIDIA's timings of cuBLAS. `tests/data/README.md` has their credit and licence."""

from pathlib import Path

SAMPLE = Path(__file__).parent.parent / "data" / "library_gemm_sample.csv"
LARGE_WEIGHTS = SAMPLE.with_name("library_gemm_large_weights.csv")
"""Evenly spaced rows of the whole table, since `SAMPLE`'s four large weights are too few for a median."""
RECORDED_TARGETS = ("a100", "b200", "h100", "h200")
