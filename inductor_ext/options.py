"""The backend's own options."""

from dataclasses import dataclass
from typing import Literal

from schedules.target import target_named


@dataclass(frozen=True)
class Options:
    simulate: str | None = None
    claim: Literal["faster", "all"] = "faster"

    def __post_init__(self) -> None:
        if self.simulate is not None:
            target_named(self.simulate)
        if self.claim not in ("faster", "all"):
            raise ValueError(f"the option claim is 'faster' or 'all', not {self.claim!r}")
