"""Set each documented model's totals beside Inductor's, with default options. It needs no GPU."""

import argparse
import functools
import sys
from dataclasses import replace

import torch

from benchmarks.architectures import ARCHITECTURES
from benchmarks.cases.models import decoding, prefill
from inductor_ext import explain
from inductor_ext.cli.llama import SIZES

FIELDS = ("launches", "moved_bytes", "peak_bytes", "predicted_us")
_TOKENS = {"toy": (128,), "135m": (128, 512, 2048), "1b": (512, 2048), "8b": (512, 2048)}


def architecture(name, trains):
    model, inputs = ARCHITECTURES[name].build(torch.bfloat16)
    model.requires_grad_(trains)

    def call():
        output = model(**inputs).last_hidden_state
        return output.backward(output.detach()) if trains else output

    return call, ()


def _on_meta(case):
    with torch.device("meta"):
        return case.function(), case.inputs()


def workloads(layers):
    """By name, how to build a function and its arguments."""
    found = {}
    for size, lengths in _TOKENS.items():
        config = replace(SIZES[size], layers=layers or SIZES[size].layers)
        for case in (*(prefill(size, tokens, config) for tokens in lengths), decoding(size, config)):
            found[case.name] = functools.partial(_on_meta, case)
    for name in ARCHITECTURES:
        found[f"{name}-inference"] = functools.partial(architecture, name, trains=False)
        found[f"{name}-training"] = functools.partial(architecture, name, trains=True)
    return found


def excesses(report):
    """The totals in which ours exceed Inductor's."""
    return [
        field for field in FIELDS if getattr(report.totals, field) > getattr(report.inductors_totals, field)
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.totals", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the models with one of these in their names")
    parser.add_argument("--layers", type=int, help="of each LLaMA size (default: all of them)")
    arguments = parser.parse_args(argv)
    print("| model | launches | bytes moved | peak memory | predicted speed |\n" + "| --- " * 5 + "|")
    status = 0
    for name, build in workloads(arguments.layers).items():
        if any(word in name for word in arguments.words or [""]):
            report = explain(*build())
            ours, theirs = report.totals, report.inductors_totals
            ratios = ours.moved_bytes / theirs.moved_bytes, ours.peak_bytes / theirs.peak_bytes
            cells = [f"{ours.launches} / {theirs.launches}", *(f"{ratio:.2f}×" for ratio in ratios)]
            print(
                f"| {name} | {' | '.join(cells)} | {theirs.predicted_us / ours.predicted_us:.2f}× |",
                flush=True,
            )
            for field in excesses(report):
                status = 1
                print(f"{name}: {field} {getattr(ours, field)} > {getattr(theirs, field)}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
