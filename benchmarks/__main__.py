"""Check and time the kernels on a GPU, the most telling first, and compare the results with the targets."""

import argparse
import datetime
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import IMPORTED_AT, parts, records
from benchmarks.run import journal, plan
from benchmarks.run.rehearsal import Rehearsal
from benchmarks.run.runner import Runner
from benchmarks.summary import summary

_TIME_LIMIT_SECONDS = 540
_MOST_WORKERS = 16
"""Each holds a CUDA context and a case's tensors."""
_WIND_DOWN_SHARE, _WIND_DOWN_SECONDS = 0.02, 6
"""Jobs stop this share of the limit and these seconds before it. The rest is for the summary."""


def main(argv=None, began=None):
    """`began` is the reading of `time.monotonic` from which the time limit counts. By default it is now."""
    began = began or time.monotonic()
    parser = _parser()
    arguments = parser.parse_args(argv)
    for complaint in _complaints(arguments):
        parser.error(complaint)
    if arguments.summary:
        print(summary(*arguments.summary))
        return 0
    stages = _stages(arguments, parser)

    out, end = _folder(arguments), began + arguments.time_limit
    deadline = end - _WIND_DOWN_SHARE * arguments.time_limit - _WIND_DOWN_SECONDS
    notes = journal.Journal(out, arguments.resume, measured=not arguments.rehearse)
    print(f"The results go to {out}", flush=True)
    Runner(out, notes, arguments.workers, deadline, arguments.rehearse).run(stages)
    print(f"\n{summary(out)}\nThe results are in {out}", flush=True)

    shortfalls = list(_shortfalls(stages, arguments.parts, notes.outcomes))
    if shortfalls:
        print(f"Not passed: {'; '.join(shortfalls)}")
    return 1 if shortfalls else 0


def _shortfalls(stages, named, outcomes):
    """A part may run nothing only if it was not asked for by name and the time ran out before its stage."""
    planned = [job.part for stage in stages for job in stage.jobs]
    required = named or {job.part for stage in stages if stage.first for job in stage.jobs}
    verdicts = {
        part: journal.verdict(outcome for (its_part, _), outcome in outcomes.items() if its_part == part)
        for part in [*planned, *named]
    }
    ran_nothing_at_all = set(verdicts.values()) <= {journal.RAN_NOTHING}
    for part, verdict in verdicts.items():
        if verdict == journal.FAILED or (
            verdict == journal.RAN_NOTHING and (part in required or ran_nothing_at_all)
        ):
            yield f"{part} {verdict.lower()}"


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(parts.NAMES)}")
    add("-k", default="", metavar="EXPRESSION", help="only the cases that match, as in pytest")
    add(
        "--time-limit",
        type=float,
        default=_TIME_LIMIT_SECONDS,
        metavar="SECONDS",
        help="for the whole command (default: %(default)s)",
    )
    add(
        "--workers",
        type=int,
        default=min(len(os.sched_getaffinity(0)), _MOST_WORKERS),
        help="how many processes compile side by side (default: %(default)s)",
    )
    add("--out", type=Path, metavar="DIR", help="by default a new folder in benchmarks/results")
    add(
        "--resume", action="store_true", help="run only what has not yet passed, crashed or hung in --out DIR"
    )
    add("--summary", type=Path, nargs="+", metavar="DIR", help="only summarise earlier runs")
    add("--rehearse", action="store_true", help="on the CPU, with tiny shapes; measures nothing")
    add("--plant-crash", metavar="CASE", help="in a rehearsal, make this case's first kernel fault")
    add("--plant-hang", metavar="CASE", help="in a rehearsal, make this case's first kernel hang")
    return parser


def _complaints(arguments):
    for name in set(arguments.parts) - set(parts.NAMES):
        yield f"there is no part {name!r}; the parts are {', '.join(parts.NAMES)}"
    if not (0 < arguments.time_limit < float("inf") and arguments.workers > 0):
        yield "--time-limit and --workers take positive numbers"
    if arguments.summary and (arguments.out or arguments.rehearse):
        yield "--summary is not allowed with --out or --rehearse"
    for folder in arguments.summary or ():
        if not any((folder / file).exists() for file in records.FILES):
            yield f"{folder} holds no run"
    if arguments.resume and not arguments.out:
        yield "--resume needs the --out DIR of the run to continue"
    if (arguments.plant_crash or arguments.plant_hang) and not arguments.rehearse:
        yield "--plant-crash and --plant-hang need --rehearse"
    if out := arguments.out:
        if arguments.rehearse and out.resolve().is_relative_to(records.RESULTS):
            yield f"{records.RESULTS} is for runs on real hardware"
        lines = (line for file in records.FILES for line in records.read(out / file))
        if any(line.get("measured") == arguments.rehearse for line in lines):
            yield f"a rehearsal and a run on a GPU cannot share {out}"
    if not (arguments.rehearse or arguments.summary or torch.cuda.is_available()):
        yield "there is no GPU to measure; --rehearse tries the whole procedure on the CPU"


def _stages(arguments, parser):
    rehearsal = Rehearsal(arguments.plant_crash, arguments.plant_hang) if arguments.rehearse else None
    names = arguments.parts or (parts.REHEARSED if rehearsal else parts.NAMES)
    try:
        stages = plan.stages(names, arguments.k, rehearsal)
    except plan.KeywordError as error:
        parser.error(f"-k {arguments.k!r}: {error}")
    jobs = dict.fromkeys(job.name for stage in stages for job in stage.jobs)
    for planted in {arguments.plant_crash, arguments.plant_hang} - {None, *jobs}:
        parser.error(f"this rehearsal has no case {planted!r}; it has {', '.join(jobs)}")
    return stages


def _folder(arguments):
    if arguments.out:
        return arguments.out.resolve()
    if arguments.rehearse:
        return Path(tempfile.mkdtemp(prefix="rehearsal-"))
    device = re.sub(r"\W+", "-", torch.cuda.get_device_name().lower())
    return records.RESULTS / f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d-%H%M%S}-{device}"


if __name__ == "__main__":
    # Being terminated must unwind far enough to remove the workers' caches.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main(began=IMPORTED_AT))
