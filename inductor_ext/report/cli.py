"""The `inductor-ext` command."""

import argparse
from collections.abc import Sequence

from inductor_ext.report.demo import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="inductor-ext", description="See what the backend does.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    about = "compile a toy LLaMA, and print its kernels, its error and, on a GPU, its times"
    commands.add_parser("demo", help=about, description=about).set_defaults(run=demo)

    arguments = vars(parser.parse_args(argv))
    return arguments.pop("run")(**arguments)
