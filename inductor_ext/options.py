"""The backend's own options."""

import re
import typing
from dataclasses import dataclass
from typing import Literal

from schedules.target import target_named

_KERNEL_NAME = re.compile(r"(matmul|attention|reduction|copy)\w*_[0-9a-f]{8}")


@dataclass(frozen=True)
class Options:
    simulate: str | None = None
    claim: Literal["faster", "all"] = "faster"
    gluon: bool = False
    barriers: Literal["pruned", "pessimistic"] = "pruned"
    verify: bool = False
    skip: tuple[str, ...] = ()
    batch_invariant: bool = False
    dependent_launch: Literal[True, False, "signal", "prefetch"] = True
    """Each word names the one thing that a kernel then does before it waits. True is both."""
    chunk_loss: bool = False
    split_float32: Literal[True, False, None] = None
    """None leaves it to the GPU's calibration profile, and without one is False."""

    def __post_init__(self) -> None:
        if self.simulate is not None:
            target_named(self.simulate)
        for name, kind in self.__annotations__.items():
            choices = (True, False) if kind is bool else typing.get_args(kind)
            is_choice = kind is bool or typing.get_origin(kind) is Literal
            if is_choice and (value := getattr(self, name)) not in choices:
                raise ValueError(f"the option {name} is {' or '.join(map(repr, choices))}, not {value!r}")
        names = self.skip if isinstance(self.skip, list | tuple | set | frozenset) else [self.skip]
        for name in names:
            if not (isinstance(name, str) and _KERNEL_NAME.fullmatch(name)):
                raise ValueError(
                    f"the option skip takes kernel names as the report gives them, "
                    f"such as 'matmul_bias_gelu_5f3a09c1', not {name!r}"
                )
        object.__setattr__(self, "skip", tuple(sorted(set(names))))
        for name in ("gluon", "chunk_loss") if self.batch_invariant else ():
            if getattr(self, name):
                raise ValueError(f"the options {name} and batch_invariant cannot be combined")

    @property
    def claims_all(self) -> bool:
        return self.claim == "all" or self.batch_invariant
