"""Hugging Face's models, unmodified, on the virtual H100 with default options."""

import pytest

from benchmarks.architectures import ARCHITECTURES
from benchmarks.launches import MODES, compare

# The whole matrix takes too long for CI. `python -m benchmarks.launches` runs it, with the same checks.
CHECKED = {
    "LLaMA": ["inference-autocast", "training"],
    "Qwen2": ["inference"],
    "Qwen3": ["inference"],
    "Phi-3": ["inference-autocast"],
    "GPT-2": ["inference", "training-autocast"],
    "BERT": ["training"],
    "ViT": ["inference"],
    "T5": ["inference"],
    "Whisper": ["inference", "training"],
}
IN_CI = {("LLaMA", "inference-autocast"), ("Qwen3", "inference"), ("GPT-2", "training-autocast")}
CASES = [
    pytest.param(name, mode, marks=[pytest.mark.slow] * ((name, mode) not in IN_CI))
    for name in ARCHITECTURES
    for mode in CHECKED[name]
]


@pytest.mark.parametrize(("architecture", "mode"), CASES)
@pytest.mark.sampled
def test_a_model_is_accurate_in_fewer_launches_than_inductor(architecture, mode):
    comparison = compare(architecture, mode)
    assert not comparison.inaccurate
    passes = {launch.backward for launch in comparison.ours if launch.kind == "ours"}
    assert passes == {False, MODES[mode].trains}
    assert len(comparison.ours) < len(comparison.inductors)
    if MODES[mode].trains:
        assert len(comparison.errors) > 1, "no gradient was compared"
        assert 0 < comparison.saved_bytes <= comparison.inductors_saved_bytes
