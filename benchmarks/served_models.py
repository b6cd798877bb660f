"""Predict a decoding step of five architectures, at two layers: `python -m benchmarks.served_models`."""

import argparse
import tempfile

import torch
import transformers

from inductor_ext import explain
from inductor_ext.cli.models import Model

CONFIGS = {
    "gpt-oss": ("GptOss", "GptOssConfig", {"num_local_experts": 32}),
    "DeepSeek-V3": ("DeepseekV3", "DeepseekV3Config", {"first_k_dense_replace": 1}),
    "Qwen3.5": ("Qwen3_5", "Qwen3_5TextConfig", {"layer_types": ["linear_attention", "full_attention"]}),
    "Qwen3-MoE": ("Qwen3Moe", "Qwen3MoeConfig", {}),
    "Gemma 3": ("Gemma3", "Gemma3TextConfig", {"layer_types": ["sliding_attention", "full_attention"]}),
}
"""All other sizes are transformers' defaults."""


def config_of(name, **sizes):
    family, kind, settings = CONFIGS[name]
    settings = {"num_hidden_layers": 2, "architectures": [f"{family}ForCausalLM"]} | settings | sizes
    return getattr(transformers, kind)(**settings)


@torch.no_grad()
def decoding(name, rows, keys=4096):
    with tempfile.TemporaryDirectory() as folder:
        config_of(name).save_pretrained(folder)
        step = Model(folder, "bfloat16", rows, keys, "decode").build("meta")
    return explain(step.fn, step.args, step.kwargs)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.served_models", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    rows = parser.parse_args().rows
    print("| model |", *(f"launches at {count} | predicted speed |" for count in rows))
    print("| --- |" + " --- | --- |" * len(rows))
    for name in CONFIGS:
        totals = ((x.totals, x.inductors_totals) for x in (decoding(name, count) for count in rows))
        cells = (f"{a.launches} / {b.launches} | {b.predicted_us / a.predicted_us:.2f}× |" for a, b in totals)
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
