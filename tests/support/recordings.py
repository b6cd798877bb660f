"""A sample of NVIDIA's timings of cuBLAS. `tests/data/README.md` has its credit and licence."""

from pathlib import Path

SAMPLE = Path(__file__).parent.parent / "data" / "library_gemm_sample.csv"
RECORDED_TARGETS = ("a100", "b200", "h100", "h200")
