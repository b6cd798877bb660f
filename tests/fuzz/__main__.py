"""Compare random programs with eager and float64: `python -m tests.fuzz --count 100 --seed 0`."""

import argparse
import collections
import itertools
import re
import sys
import textwrap

from tests.fuzz.generate import generate
from tests.fuzz.judge import as_script, judge


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first program's; the next has one more")
    parser.add_argument(
        "--launches", action="store_true", help="also print programs that launch more than under Inductor"
    )
    parser.add_argument("--on", action="append", default=[], help="an option to set to True, such as verify")
    parser.add_argument("--having", default="", help="run only the programs whose text matches this pattern")
    arguments = parser.parse_args()
    counts = collections.Counter()
    programs = ((seed, generate(seed)) for seed in itertools.count(arguments.seed))
    chosen = (each for each in programs if re.search(arguments.having, each[1]))
    for seed, source in itertools.islice(chosen, arguments.count):
        compare = arguments.launches and "'claim': 'faster'" in source
        verdict = judge(source, compare, dict.fromkeys(arguments.on, True))
        backend, inductor = verdict.backend, verdict.inductor
        extra = compare and not (backend.fault or inductor.fault) and backend.launches > inductor.launches
        counts.update(
            ours=backend.ours > 0, mismatch=verdict.mismatch, shared=verdict.shared, extra=int(extra)
        )
        if verdict.mismatch:
            _show(f"seed {seed}: MISMATCH\n{backend.fault}", source)
        elif verdict.shared:
            _show(f"seed {seed}: SHARED with Inductor\n{backend.fault}\nInductor: {inductor.fault}", source)
        elif extra:
            _show(f"seed {seed}: LAUNCHES {backend.launches}, against Inductor's {inductor.launches}", source)
    print(
        f"{arguments.count} programs, {counts['ours']} ran our kernels, {counts['mismatch']} mismatches, "
        f"{counts['shared']} more that Inductor shares"
        + f", {counts['extra']} with extra launches"
        * arguments.launches
    )
    return int(counts["mismatch"] > 0)


def _show(heading, source):
    print(textwrap.indent(heading, "# "), as_script(source), sep="\n", flush=True)


if __name__ == "__main__":
    sys.exit(main())
