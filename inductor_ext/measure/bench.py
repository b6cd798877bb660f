"""Where jobs run: on the GPU, unless a rehearsal puts a stand-in in its place."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from inductor_ext.measure import device
from inductor_ext.measure.case import Case
from inductor_ext.measure.job import Outcome, Result
from inductor_ext.measure.worker import Link

STRICT: dict[str, Any] = {"dynamic": False, "fullgraph": True}
"""For `torch.compile`: one shape, and no graph break or recompile limit that falls back to eager unseen."""


@dataclass(frozen=True)
class Bench:
    where: ClassVar = torch.device("cuda")
    options: ClassVar[Mapping[str, Any]] = {}
    """For every compile with our backend."""
    environment: ClassVar[Mapping[str, str]] = {}
    """For the workers."""
    repeats: ClassVar = 50
    """Of a form's call, each of which has to give the same bits."""
    most_schedules: ClassVar = 10
    rounds: ClassVar = 5

    def compiled(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
        return torch.compile(fn, backend="inductor_ext", options={**options, **self.options}, **STRICT)

    def built(self, case: Case, link: Link) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A case's function and arguments, on the device."""
        with link.gpu_turn(), self.where:
            built = case.function(), case.inputs()
            device.synchronize()
            device.give_back_memory()
        return built

    def staged(self, name: str, link: Link) -> contextlib.AbstractContextManager[Any]:
        """Around each job."""
        return contextlib.nullcontext()

    def run(self, task: Callable[[str, "Bench", Link], Result], name: str, link: Link) -> Result:
        """The result of a task, whatever it raises. A job carries a name, since a case cannot be pickled."""
        with self.staged(name, link):
            torch.manual_seed(0)
            try:
                result = task(name, self, link)
            except torch.OutOfMemoryError:
                result = Result(Outcome.SKIPPED, "the GPU's memory ran out")
            except Exception:
                result = Result(Outcome.FAILED, traceback.format_exc())
            try:
                device.synchronize()  # After a fault, every call of CUDA fails until the process ends.
            except Exception:
                return Result(Outcome.CRASHED, result.detail or traceback.format_exc())
            torch._dynamo.reset()
            gc.collect()
            device.give_back_memory()
            return result
