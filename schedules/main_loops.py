"""The ways in which a matmul's operands arrive. The cost model and the planner know only this table."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from schedules.target import Target


@dataclass(frozen=True)
class MainLoop:
    speed_share: str
    """The field of `Rates` with its share of the library's speed, where arithmetic is the bound."""
    persistent_on: Mapping[str, str] = field(default_factory=dict)
    """If it is persistent and loads by TMA: the architectures that have it, each with its instruction."""
    handicap: float = 1
    """How much faster than another it has to be predicted to be chosen."""
    by_hand: bool = False
    """We synchronise it, in Gluon. So only the option `gluon`, or a calibration that it won, brings it."""


_PERSISTENT_HANDICAP = 1.02
"""Descriptors cost time on the host, and a persistent kernel leaves no room for the next one to start."""

MAIN_LOOPS = {
    "pointers": MainLoop("pointers_speed_share"),
    "gemv": MainLoop("streaming_speed_share"),
    "tma": MainLoop("tma_speed_share", {"90": "wgmma", "100": "tcgen05"}, _PERSISTENT_HANDICAP),
    "ring": MainLoop("ring_speed_share", {"90": "wgmma"}, _PERSISTENT_HANDICAP, by_hand=True),
}


def offered(target: Target, gluon: bool = False) -> tuple[str, ...]:
    return tuple(name for name, x in MAIN_LOOPS.items() if gluon or not x.by_hand or target.trusts(name))
