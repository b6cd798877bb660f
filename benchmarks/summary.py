"""A run as text: each case, then each target, then each part."""

import collections
import math
import statistics

from benchmarks import records
from benchmarks.parts import NAMES
from benchmarks.run import journal
from benchmarks.targets import TARGETS, bandwidth_share, speedup
from inductor_ext.measure.job import FAILURES, Outcome

_NOT_MEASURED = "REHEARSAL: no GPU was used, and these numbers are not measurements."
_COMPARED = {
    ("strategy", "tma"): "TMA's speed over pointers'",
    ("strategy", "ring"): "The Gluon ring's speed over pointers'",
    ("strategy", "warps"): "The Gluon reduction's speed over the plain one's",
    ("strategy", "gemv"): "The GEMV's speed over tiles'",
    ("dependent", True): "Dependent launch's speed over a plain one's",
}
_RIVALS = ("eager", "inductor", "max-autotune", "tuned")


def summary(*folders):
    """Devices are never averaged together. Where a case was run twice, the later record stands."""
    devices = collections.defaultdict(dict)
    for record in sorted(
        (r for each in folders for r in records.read(each / records.CASES)), key=lambda r: r["at"]
    ):
        devices[record["environment"]["device"]][record["case"]] = record
    sections = [section for cases in devices.values() for section in _device(list(cases.values()))]
    return "\n\n".join([*sections, *_calibrations(folders), _parts(list(journal.read(*folders).values()))])


def _calibrations(folders):
    for folder in folders:
        if lines := records.read(folder / records.CALIBRATION):
            advice = f"python -m benchmarks.fit {folder}" if lines[0]["measured"] else "not measurements"
            yield f"Calibration: {len(lines)} timings ({advice})"
            yield from filter(None, (_comparison(lines, *each) for each in _COMPARED.items()))


def _comparison(lines, feature, title):
    """For each problem, our fastest build with a feature against our fastest without it."""
    (key, value), fastest = feature, collections.defaultdict(dict)
    for line in (line for line in lines if line.get("schedule") != "library"):
        if not line.get(key) or line[key] == value:
            other = line.get("dependent" if key == "strategy" else "strategy")
            times, has_it = fastest[repr((line["problem"], other))], bool(line.get(key))
            times[has_it] = min(line["us"], times.get(has_it, math.inf))
    if not (ratios := [times[False] / times[True] for times in fastest.values() if len(times) == 2]):
        return None
    spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
    return f"{title}: {statistics.geometric_mean(ratios):.2f} over {len(ratios)} kernels, {spread}"


def _device(cases):
    environment = ", ".join(f"{key} {value}" for key, value in cases[-1]["environment"].items())
    timed = [case for case in cases if not _failed(case, "ours")]
    sections = [environment, *(_cases(timed, mode) for mode in records.MODES), _targets(cases)]
    sections += _ablations(timed)
    return sections if all(case["measured"] for case in cases) else [_NOT_MEASURED, *sections, _NOT_MEASURED]


def _ablations(cases):
    """A case named `X-without-Y` against X."""
    us = {case["case"]: case["contenders"]["ours"][records.CUDA_GRAPH]["us"] for case in cases}
    for name in us:
        whole, _, part = name.partition("-without-")
        if part and whole in us:
            yield f"{whole}, its speed with the {part} over that without: {us[name] / us[whole]:.3f}"


def _failed(case, contender):
    return "failure" in case["contenders"][contender]


def _cases(cases, mode):
    rows = [(mode, "ours, us", *(f"over {rival}" for rival in _RIVALS), "of copy", "our launches", "")]
    for case in cases:
        ours = case["contenders"]["ours"]
        rows.append(
            (
                case["case"],
                f"{ours[mode]['us']:.1f}",
                *(_speedup_cell(case, mode, rival) for rival in _RIVALS),
                f"{bandwidth_share(case, mode):.0%}" if "copy_gb_per_s" in case else "",
                str(sum(ours["our_launches"].values())),
                "" if ours["accurate"] else "INACCURATE",
            )
        )
    return _table(rows)


def _speedup_cell(case, mode, rival):
    if rival not in case["contenders"]:
        return ""
    return "failed" if _failed(case, rival) else f"{speedup(case, mode, rival):.2f}"


def _targets(cases):
    rows = [("target", "mode", "cases", "ran ours", "geomean", "worst", "goal", "")]
    for target in TARGETS:
        covered = list(filter(target.covers, cases))
        scored = [case for case in covered if not any(_failed(case, name) for name in ("ours", target.rival))]
        goal = f"{'worst' if target.in_every_case else 'geomean'} >= {target.goal:.2f}"
        if not scored:
            rows.append((target.name, "", "0", "", "", "", goal, "FAILED" if covered else "not run"))
            continue
        ran_ours = sum(bool(case["contenders"]["ours"]["our_launches"]) for case in scored)
        for mode in target.modes:
            scores = [target.score(case, mode) for case in scored]
            mean, worst = statistics.geometric_mean(scores), min(scores)
            reached = (worst if target.in_every_case else mean) >= target.goal
            verdict = _verdict(scored, reached) if scored == covered else "FAILED"
            rows.append(
                (
                    target.name,
                    mode,
                    str(len(scored)),
                    str(ran_ours),
                    f"{mean:.2f}",
                    f"{worst:.2f}",
                    goal,
                    verdict,
                )
            )
    return _table(rows)


def _verdict(cases, reached):
    if not all(case["contenders"]["ours"]["accurate"] for case in cases):
        return "INACCURATE"
    if not all(case["measured"] for case in cases):
        return "not measured"
    return "met" if reached else "missed"


def _parts(lines):
    by_part = {name: collections.Counter() for name in NAMES}
    for line in lines:
        if line["outcome"] != Outcome.COLLECTED:
            by_part.setdefault(line["part"], collections.Counter())[line["outcome"]] += 1
    rows = [
        (part, journal.verdict(counts), ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for part, counts in by_part.items()
        if counts
    ]
    text = [_table([("part", "verdict", "jobs"), *rows])]
    if absent := [part for part, counts in by_part.items() if not counts]:
        text.append(f"Not run: {', '.join(absent)}")
    text += (_trouble(line) for line in lines if line["outcome"] in (*FAILURES, Outcome.INTERRUPTED))
    if any(line["outcome"] in (Outcome.LATE, Outcome.INTERRUPTED) for line in lines):
        text.append("--resume runs the jobs that were late or interrupted.")
    if not all(line.get("measured", True) for line in lines):
        text.append(_NOT_MEASURED)
    return "\n".join(text)


def _trouble(line):
    kernels = f", in {' or '.join(line['kernels'])}" if line.get("kernels") else ""
    return f"{line['outcome']}: {line['part']}: {line['test']}{kernels}"


def _table(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
