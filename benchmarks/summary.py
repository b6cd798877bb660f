"""A run as text: each case, then each target."""

import collections
import statistics

from benchmarks import records
from benchmarks.targets import TARGETS, bandwidth_share, speedup

_NOT_MEASURED = "REHEARSAL: no GPU was used, and these numbers are not measurements."
_RIVALS = ("eager", "inductor", "max-autotune")


def summary(*folders):
    """Devices are never averaged together. Where a case was run twice, the later record stands."""
    devices = collections.defaultdict(dict)
    for record in sorted(
        (r for each in folders for r in records.read(each / records.CASES)), key=lambda r: r["at"]
    ):
        devices[record["environment"]["device"]][record["case"]] = record
    sections = [section for cases in devices.values() for section in _device(list(cases.values()))]
    return "\n\n".join([*sections, *_calibrations(folders), _tests(records.outcomes(*folders))])


def _calibrations(folders):
    for folder in folders:
        if lines := records.read(folder / records.CALIBRATION):
            advice = f"python -m benchmarks.fit {folder}" if lines[0]["measured"] else "not measurements"
            yield f"Calibration: {len(lines)} timings ({advice})"


def _device(cases):
    environment = ", ".join(f"{key} {value}" for key, value in cases[-1]["environment"].items())
    timed = [case for case in cases if not _failed(case, "ours")]
    sections = [environment, *(_cases(timed, mode) for mode in records.MODES), _targets(cases)]
    return sections if all(case["measured"] for case in cases) else [_NOT_MEASURED, *sections, _NOT_MEASURED]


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
                *("failed" if _failed(case, r) else f"{speedup(case, mode, r):.2f}" for r in _RIVALS),
                f"{bandwidth_share(case, mode):.0%}" if "copy_gb_per_s" in case else "",
                str(sum(ours["our_launches"].values())),
                "" if ours["accurate"] else "INACCURATE",
            )
        )
    return _table(rows)


def _targets(cases):
    rows = [("target", "mode", "cases", "ran ours", "geomean", "worst", "goal", "")]
    for target in TARGETS:
        covered = list(filter(target.covers, cases))
        scored = [case for case in covered if not (_failed(case, "ours") or _failed(case, "inductor"))]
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


def _tests(outcomes):
    counts = collections.Counter(outcomes.values())
    lines = ["tests: " + (", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none ran")]
    lines += (
        f"{outcome}: {test}" for test, outcome in outcomes.items() if outcome in ("failed", "interrupted")
    )
    if counts["late"]:
        lines.append("Late tests were not started before their part's deadline. --resume runs them.")
    return "\n".join(lines)


def _table(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
