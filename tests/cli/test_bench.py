import re
from pathlib import Path

import pytest
import torch

from benchmarks.run.rehearsal import stand_in_cuda
from inductor_ext.cli import bench
from inductor_ext.cli.main import main
from tests.support.harness import launches

SMALL = ["bench", "tests.cli.examples:small"]


@pytest.fixture
def rehearsal(monkeypatch):
    monkeypatch.setattr(bench, "_gpu", lambda: ("cpu", "a stand-in"))
    monkeypatch.setattr(bench.time_interleaved, "__defaults__", (1,))
    with stand_in_cuda():
        yield


def test_bench_checks_and_times_every_contender(rehearsal, capsys):
    with launches() as seen:
        assert main([*SMALL, "-o", "simulate=h100", "-o", "claim=all"]) == 0
    assert seen
    _, errors, *times = capsys.readouterr().out.split("\n\n")
    assert "passed" in errors
    assert [table.split("  ")[0] for table in times] == [
        "Measured without a CUDA graph",
        "Measured in a CUDA graph",
    ]
    for table in times:
        assert [line.split()[0] for line in table.splitlines()[1:]] == ["eager", "Inductor", "inductor_ext"]


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_bench_fails_on_an_inaccurate_result(factor, rehearsal, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda model, **kwargs: lambda x: model(x) * factor)
    assert main(SMALL) == 1
    assert "FAILED" in capsys.readouterr().out


def test_bench_says_that_it_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(SMALL) == 2
    assert "torch finds none" in capsys.readouterr().err


def test_bench_refuses_a_second_cuda_graph(capsys):
    assert main([*SMALL, "-o", "triton.cudagraphs=true"]) == 2
    assert "a CUDA graph of its own" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_on_a_gpu(capsys):
    assert main([*SMALL, "-o", "claim=all"]) == 0
    assert "Measured in a CUDA graph" in capsys.readouterr().out


def test_bench_gives_a_hugging_face_model_random_weights(rehearsal, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch, "compile", lambda model, **kwargs: model)
    assert main(["bench", str(Path(__file__).parent / "configs/llama"), "--tokens", "8"]) == 0
    error = float(re.search(r"eager +(\S+)", capsys.readouterr().out)[1])
    assert 1e-4 < error < 1e-2
