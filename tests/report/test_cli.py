import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.rehearsal import stand_in_cuda
from inductor_ext.report import demo, llama
from inductor_ext.report.cli import main


@pytest.mark.numerical
def test_the_demo_prints_kernels_and_errors_and_says_what_was_measured():
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-m", "inductor_ext", "demo"], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("matmul_", "predicted us", "ours against eager", "ours against float64", "passed"):
        assert text in done.stdout
    assert ("Measured" in done.stdout) == torch.cuda.is_available()
    assert ("simulating an H100" in done.stdout) != torch.cuda.is_available()


def test_the_demo_fails_on_inaccurate_logits(monkeypatch, capsys):
    monkeypatch.setattr(demo, "explain", lambda *args, **kwargs: "")
    monkeypatch.setattr(torch, "compile", lambda model, **kwargs: lambda tokens: model(tokens) * 1.01)
    monkeypatch.setitem(llama.SIZES, "toy", llama.Config(1, 16, 2, 1, 7, 16, max_tokens=4))
    assert main(["demo"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_the_table_of_times_has_a_row_for_each_contender(capsys):
    with stand_in_cuda():
        demo.print_times({"first": torch.neg, "second": torch.abs}, torch.ones(1))
    assert [line.split()[0] for line in capsys.readouterr().out.strip().splitlines()[1:]] == [
        "first",
        "second",
    ]


@pytest.mark.parametrize("argv", [[], ["dmeo"]])
def test_a_missing_or_unknown_command_prints_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: inductor-ext" in capsys.readouterr().err
