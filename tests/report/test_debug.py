import json
import os
import subprocess
import sys
from pathlib import Path

from inductor_ext.region import codec

PROGRAM = """
import torch

def layer(x, wide):
    return (x @ x).relu(), wide @ wide

options = {"simulate": "h100", "claim": "all"}
torch.compile(layer, backend="inductor_ext", options=options)(torch.ones(16, 16), torch.ones(4, 4).double())
"""


def test_torchs_switches_log_and_dump_our_kernels(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    switches = {"TORCH_LOGS": "+inductor_ext", "TORCH_COMPILE_DEBUG": "1"}
    switches |= {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "program.py"],
        cwd=tmp_path,
        env=os.environ | switches,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    [folder] = tmp_path.glob("torch_compile_debug/*/torchinductor/*/inductor_ext/*")
    assert f"def {folder.name}(" in (folder / "kernel.py").read_text()
    assert codec.name_of(codec.decode(json.loads((folder / "region.json").read_text()))) == folder.name
    assert "loop along k" in (folder / "region.txt").read_text()
    assert "program.py:5" in json.loads((folder / "schedule.json").read_text())["source_lines"][0]
    for text in (f"took {folder.name}", f"def {folder.name}(", "left aten.mm.default to Inductor"):
        assert done.stderr.count(text) == 1
