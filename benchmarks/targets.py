"""The speeds to reach on an H100. Every score is a ratio, and higher is better for us."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.records import MODES, NO_GRAPH


def speedup(record, mode, over="inductor"):
    return record["contenders"][over][mode]["us"] / record["contenders"]["ours"][mode]["us"]


def bandwidth_share(record, mode):
    """Counts each input and each output once, however often the kernels read it."""
    return record["moved_bytes"] / record["contenders"]["ours"][mode]["us"] / 1e3 / record["copy_gb_per_s"]


def _inductors_over_ours(key):
    return lambda record, mode: record["contenders"]["inductor"][key] / record["contenders"]["ours"][key]


def _tagged(tag):
    return lambda record: tag in record["tags"]


def _makes_no_padded_copy(record):
    return "copy" not in record["contenders"]["ours"].get("our_launches", ())


@dataclass(frozen=True)
class Target:
    name: str
    covers: Callable[[dict], bool]
    score: Callable[[dict, str], float]
    goal: float
    in_every_case: bool = False
    """Whether the worst case must reach the goal, or only the geometric mean."""
    modes: tuple[str, ...] = MODES


TARGETS = (
    Target("unaligned matmuls, over Inductor", _tagged("unaligned"), speedup, 1.42),
    Target("aligned matmuls, over Inductor", _tagged("aligned"), speedup, 1.0, in_every_case=True),
    Target(
        "host time per launch, Inductor's / ours",
        _tagged("launches"),
        _inductors_over_ours("host_us_per_launch"),
        1.0,
        in_every_case=True,
        modes=(NO_GRAPH,),
    ),
    Target(
        "peak memory, Inductor's / ours",
        _makes_no_padded_copy,
        _inductors_over_ours("peak_bytes"),
        1.0,
        in_every_case=True,
        modes=(NO_GRAPH,),
    ),
    Target(
        "rows on chip, share of copy bandwidth", _tagged("on-chip"), bandwidth_share, 0.9, in_every_case=True
    ),
    Target("all reductions, over Inductor", _tagged("reduction"), speedup, 0.97, in_every_case=True),
    Target("a few long rows, over Inductor", _tagged("long-rows"), speedup, 1.3),
)
