"""Run the numerical tests and the benchmarks on a GPU, and compare the results with the targets."""

import argparse
import datetime
import re
import signal
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import records, runner
from benchmarks.parts import NUMERICS, PARTS, SANITISER
from benchmarks.summary import summary

_NAMES = [NUMERICS, *PARTS, SANITISER]


def main(argv=None):
    arguments = _parse(argv)
    if arguments.summary:
        print(summary(*arguments.summary))
        return 0

    rehearsal, out = arguments.rehearse, _folder(arguments)
    names = arguments.parts or _NAMES
    timed = [name for name in names if name in PARTS]
    runs = {NUMERICS: runner.numerics_arguments(rehearsal)} if NUMERICS in names else {}
    # Starting a process for each part would take most of a rehearsal's time.
    for parts in [timed] if rehearsal and timed else [[name] for name in timed]:
        runs[", ".join(parts)] = runner.suite_arguments(parts, out, rehearsal)
    if SANITISER in names:
        runs[SANITISER] = runner.sanitiser_arguments(rehearsal)

    shared = ["-k", arguments.k, *["--resume"] * arguments.resume]
    failed = []
    for title, pytest_arguments in runs.items():
        print(f"\n== {title}" + " (rehearsal: not measurements)" * rehearsal, flush=True)
        if not runner.run_pytest([*pytest_arguments, *shared], out, rehearsal, sanitise=title == SANITISER):
            failed.append(title)
    print(f"\n{summary(out)}\nThe results are in {out}")
    if failed:
        print(f"Failed: {'; '.join(failed)}")
    return 1 if failed else 0


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(_NAMES)}")
    parser.add_argument(
        "-k", default="", metavar="EXPRESSION", help="only the cases that match, as in pytest"
    )
    parser.add_argument("--resume", action="store_true", help="run only what has not yet passed in --out DIR")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--out", type=Path, metavar="DIR", help="by default a new folder in benchmarks/results"
    )
    where.add_argument(
        "--rehearse", action="store_true", help="on the CPU, with tiny shapes; measures nothing"
    )
    where.add_argument("--summary", type=Path, nargs="+", metavar="DIR", help="only summarise earlier runs")
    arguments = parser.parse_args(argv)
    for name in set(arguments.parts) - set(_NAMES):
        parser.error(f"there is no part {name!r}; the parts are {', '.join(_NAMES)}")
    for folder in arguments.summary or ():
        if not any((folder / file).exists() for file in (records.CASES, records.TESTS)):
            parser.error(f"{folder} holds no run")
    if arguments.resume and not arguments.out:
        parser.error("--resume needs the --out DIR of the run to continue")
    if not (arguments.rehearse or arguments.summary or torch.cuda.is_available()):
        parser.error("there is no GPU to measure; --rehearse tries the whole procedure on the CPU")
    return arguments


def _folder(arguments):
    if arguments.rehearse:
        return Path(tempfile.mkdtemp(prefix="rehearsal-"))
    if arguments.out:
        return arguments.out.resolve()
    device = re.sub(r"\W+", "-", torch.cuda.get_device_name().lower())
    return records.RESULTS / f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d-%H%M%S}-{device}"


if __name__ == "__main__":
    # A part has its own process group, so being terminated must unwind far enough to end it.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
