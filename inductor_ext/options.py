"""The backend's own options."""

import typing
from dataclasses import dataclass
from typing import Literal

from schedules.target import target_named


@dataclass(frozen=True)
class Options:
    simulate: str | None = None
    claim: Literal["faster", "all"] = "faster"
    gluon: bool = False
    barriers: Literal["pruned", "pessimistic"] = "pruned"

    def __post_init__(self) -> None:
        if self.simulate is not None:
            target_named(self.simulate)
        for name, kind in self.__annotations__.items():
            choices = (True, False) if kind is bool else typing.get_args(kind)
            is_choice = kind is bool or typing.get_origin(kind) is Literal
            if is_choice and (value := getattr(self, name)) not in choices:
                raise ValueError(f"the option {name} is {' or '.join(map(repr, choices))}, not {value!r}")
