import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inductor_ext.cli import demo, llama
from inductor_ext.cli.main import main
from inductor_ext.cli.models import BadInput, Model

CONFIGS = Path(__file__).parent / "configs"
EXAMPLES = "tests.cli.examples"


@pytest.mark.numerical
@pytest.mark.slow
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


@pytest.mark.parametrize("argv", [[], ["dmeo"]])
def test_a_missing_or_unknown_command_prints_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: inductor-ext" in capsys.readouterr().err


def test_explain_takes_a_function_with_a_target_options_a_dtype_and_files(tmp_path, capsys):
    files = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
    flags = ["--target", "a100", "--dtype", "bfloat16", "-o", "claim=all", "-o", "gluon=False"]
    assert main(["explain", f"{EXAMPLES}:huge", *flags, *files]) == 0
    [kernel] = json.loads((tmp_path / "r.json").read_text())["kernels"]
    assert "bfloat16[262144, 262144]" in kernel["source"]
    assert kernel["name"] in (tmp_path / "r.html").read_text()
    assert capsys.readouterr().out.startswith("a100: predicted")


def test_a_function_is_found_in_the_current_folder(tmp_path, monkeypatch, capsys):
    text = "import torch\ndef build(): return torch.neg, {'input': torch.ones(int(torch.tensor(2)))}"
    (tmp_path / "a_local_model.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(["explain", "a_local_model:build", "--device", "cpu"]) == 0
    assert "no launches of ours" in capsys.readouterr().out


def test_explain_takes_a_hugging_face_folder_without_weights(tmp_path, capsys):
    pytest.importorskip("transformers")
    path = tmp_path / "r.json"
    assert (
        main(["explain", str(CONFIGS / "llama"), "--batch", "3", "--tokens", "8", "--json", str(path)]) == 0
    )
    out = capsys.readouterr().out
    assert all(word in out for word in ("rotary", "silu_gated", "norm", "modeling_llama.py"))
    assert "m < 24" in path.read_text()
    assert " model.layers." in out


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ((CONFIGS / "llama/config.json").read_text(), ["--tokens", "65"], "at most 64 tokens"),
        ('{"model_type": "lama"}', [], "model type `lama`"),
        ("{", [], "not a valid JSON"),
        ('{"model_type": "whisper"}', [], "takes input_features"),
    ],
    ids=["tokens", "type", "syntax", "inputs"],
)
def test_a_bad_hugging_face_folder_is_named(config, flags, message, tmp_path, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(config)
    assert main(["explain", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def explained(tmp_path, *argv):
    assert main(["explain", *argv, "--json", str(tmp_path / "r.json")]) == 0
    return json.loads((tmp_path / "r.json").read_text())


def test_a_decoding_step_writes_into_a_static_cache(tmp_path):
    report = explained(tmp_path, str(CONFIGS / "llama"), "--step", "decode", "--tokens", "32")
    assert any("scatter" in kernel["name"] for kernel in report["kernels"])
    assert report["notes"] == []


def test_the_cache_takes_the_shapes_that_the_model_gives_it(tmp_path):
    """Latent attention caches keys and values of different widths."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 32, "kv_lora_rank": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | heads | {"num_hidden_layers": 1}))
    assert explained(tmp_path, str(tmp_path), "--step", "decode", "--tokens", "32")["kernels"]


@pytest.mark.parametrize("model", [[str(CONFIGS / "llama"), "--tokens", "8"], [f"{EXAMPLES}:small"]])
@pytest.mark.slow
def test_a_training_step_has_a_backward_pass(tmp_path, model):
    report = explained(tmp_path, *model, "--step", "train")
    assert any(each["backward"] for each in report["kernels"] + report["declined"])
    assert report["notes"] == []


def test_a_mode_and_a_simulated_target_are_options(tmp_path):
    report = explained(tmp_path, f"{EXAMPLES}:small", "-o", "mode=max-autotune", "-o", "simulate=a100")
    assert report["target"] == "a100"
    assert "max-autotune" in report["notes"][0]


def test_a_missing_transformers_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["explain", str(CONFIGS / "llama")]) == 2
    assert "pip install transformers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["no_such_module:build"], "No module named 'no_such_module'"),
        ([f"{EXAMPLES}:absent"], "has no attribute 'absent'"),
        ([f"{EXAMPLES}:small", "-o", "mode=bad"], "the modes are default"),
        ([f"{EXAMPLES}:torch"], "is a module, not a function"),
        ([f"{EXAMPLES}:without_inputs"], "must return (model, inputs)"),
        ([f"{EXAMPLES}:failing"], 'raise RuntimeError("no checkpoint")'),
        ([f"{EXAMPLES}:mismatched"], "same reduction dim"),
        ([f"{EXAMPLES}:branching"], "reads a tensor's values"),
        ([f"{EXAMPLES}:failing", "-o", "clam=all"], "did you mean 'claim'"),
        ([f"{EXAMPLES}:small", "--tokens", "8"], "makes its own inputs"),
        (["nets/tiny.py:build"], "write nets.tiny:build"),
        (["tiny.py"], "tiny:build"),
        (["./absent"], "not a folder with a config.json"),
    ],
)
def test_bad_input_is_named_without_a_traceback(argv, message, capfd):
    assert main(["explain", *argv]) == 2
    error = capfd.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "v100"], "invalid choice: 'v100'"),
        (["--tokens", "0"], "not a positive integer"),
        (["-o", "gluon"], "not KEY=VALUE"),
        (["--html", "absent/r.html"], "absent does not exist"),
        (["--json", "."], "is a folder"),
    ],
)
def test_a_bad_flag_is_named(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", f"{EXAMPLES}:small", *flags])
    assert message in capsys.readouterr().err


def test_the_traceback_is_there_on_request():
    with pytest.raises(RuntimeError, match="no checkpoint"):
        main(["explain", f"{EXAMPLES}:failing", "--traceback"])


def test_layers_keeps_the_first_ones_and_their_types(tmp_path):
    transformers = pytest.importorskip("transformers")
    kinds = ["sliding_attention", "full_attention", "full_attention"]
    transformers.Gemma3TextConfig(num_hidden_layers=3, layer_types=kinds).save_pretrained(tmp_path)
    network = Model(str(tmp_path), layers=2).build("meta").fn
    assert (len(network.layers), network.config.layer_types) == (2, kinds[:2])
    with pytest.raises(BadInput, match="at least 4 layers"):
        Model(str(tmp_path), layers=4).build("meta")
