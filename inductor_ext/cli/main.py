"""The `inductor-ext` command."""

import argparse
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from inductor_ext.cli.bench import bench
from inductor_ext.cli.demo import demo
from inductor_ext.cli.models import DEFAULT_DTYPE, DEFAULT_TOKENS, BadInput, Model
from inductor_ext.inductor.settings import split_settings
from inductor_ext.report.explain import explain
from inductor_ext.runtime.devices import LOCAL
from schedules.target import targets


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "demo":
        return demo()
    # Fake tensors log a traceback before they raise, as for shapes that do not match.
    fakes_log = logging.getLogger("torch._subclasses.fake_tensor")
    fakes_log.disabled = not arguments.traceback
    try:
        return _COMMANDS[arguments.command](arguments)
    except KeyboardInterrupt:
        print("inductor-ext: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if arguments.traceback:
            raise
        print(f"inductor-ext: error: {_cause(error)}", file=sys.stderr)
        return 2
    finally:
        fakes_log.disabled = False


def _model_and_options(arguments: argparse.Namespace) -> tuple[Model, dict[str, Any]]:
    options = dict(arguments.option)
    split_settings(None, options)  # A misspelt option should not wait for the model to be built.
    sizes = arguments.batch, arguments.tokens
    return Model(arguments.model, arguments.dtype, *sizes, arguments.step, arguments.layers), options


def _explain(arguments: argparse.Namespace) -> int:
    model, options = _model_and_options(arguments)
    with torch.set_grad_enabled(model.step == "train"):
        workload = model.build(arguments.device)
        dynamic = arguments.dynamic or None
        report = explain(workload.fn, workload.args, workload.kwargs, arguments.target, options, dynamic)
    for path, render in ((arguments.json, report.to_json), (arguments.html, report.to_html)):
        if path:
            path.write_text(render() + "\n", "utf-8")
    print(report)
    return 0


def _calibrate(arguments: argparse.Namespace) -> int:
    # Only this command needs scipy, which is slow to import.
    from inductor_ext.cli import calibrate

    return calibrate.command(arguments.minutes)


_COMMANDS: dict[str, Callable[[argparse.Namespace], int]] = {
    "explain": _explain,
    "bench": lambda arguments: bench(*_model_and_options(arguments)),
    "calibrate": _calibrate,
}


def _cause(error: Exception) -> str:
    """The first error of a chain, without the stacks that Dynamo appends, and the user's line if any."""
    if isinstance(error, BadInput):
        return str(error)
    first: BaseException = error
    while not isinstance(first, ValueError) and (earlier := first.__cause__ or first.__context__):
        first = earlier
    ours = (str(Path(__file__).parents[2] / "inductor_ext"), str(Path(__file__).parents[2] / "schedules"))
    libraries = (*ours, *torch.__path__, os.path.dirname(os.__file__), "<")
    frames = [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or ())]
    users = [frame for frame in frames if not frame.filename.startswith(libraries)]
    lines = [f"{type(first).__name__}: " + str(first).strip().partition("\n")[0]]
    lines += [f"  at {frame.filename}:{frame.lineno}: {frame.line}" for frame in users[-1:]]
    return "\n".join([*lines, "  (--traceback shows more)"])


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add(
        "model",
        metavar="MODEL",
        help="module:function, which returns (model, inputs), or a Hugging Face model's name or folder",
    )
    add(
        "-o",
        "--option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="an option of torch.compile, such as claim=all or mode=max-autotune; may be repeated",
    )
    add(
        "--dtype",
        choices=("float16", "bfloat16", "float32"),
        help=f"default: {DEFAULT_DTYPE} for a Hugging Face model, and a function's own",
    )
    add("--batch", metavar="N", type=_count, help="for a Hugging Face model (default: 1)")
    add("--tokens", metavar="N", type=_count, help=f"for a Hugging Face model (default: {DEFAULT_TOKENS})")
    add(
        "--layers",
        metavar="N",
        type=_count,
        help="only the first layers of a Hugging Face model",
    )
    add("--traceback", action="store_true", help="show the traceback of an error")
    shared.set_defaults(step="forward")

    parser = argparse.ArgumentParser(prog="inductor-ext", description="See what the backend does.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)

    about = "list the kernels that a model would run on any target, with no GPU and no weights"
    add = commands.add_parser("explain", help=about, description=about, parents=[shared]).add_argument
    add("--target", choices=[*targets(), LOCAL], help=f"default: h100; {LOCAL} is this machine's GPU")
    add(
        "--step",
        choices=("forward", "decode", "train"),
        help="decode: one token, against a static cache of --tokens; train: forward and backward",
    )
    add("--dynamic", action="store_true", help="compile for dynamic sizes")
    add("--device", choices=("meta", "cpu"), default="meta", help="where the model is built (default: meta)")
    add("--json", metavar="FILE", type=_output, help="also write the report as JSON")
    add("--html", metavar="FILE", type=_output, help="also write the report as a web page")

    about = "measure a model's error and time on this GPU, beside eager's and Inductor's"
    commands.add_parser("bench", help=about, description=about, parents=[shared])

    about = "check and time every form of kernel on this GPU, and save a profile that the backend then uses"
    add = commands.add_parser("calibrate", help=about, description=about).add_argument
    add("--minutes", metavar="N", type=_count, default=5, help="when timing stops (default: 5)")
    add("--traceback", action="store_true", help="show the traceback of an error")
    about = "compile a toy LLaMA, and print its kernels, its error and, on a GPU, its times"
    commands.add_parser("demo", help=about, description=about)
    return parser


def _option(text: str) -> tuple[str, Any]:
    """The value is JSON, one of Python's constants, or else a string."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except json.JSONDecodeError:
        return key, value


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _output(text: str) -> Path:
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    return path
