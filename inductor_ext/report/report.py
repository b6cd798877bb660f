"""The result of `explain`."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from inductor_ext.plan.workspace import Declined
from inductor_ext.report.page import page
from inductor_ext.report.records import KernelReport
from inductor_ext.report.table import table
from inductor_ext.strategies import Schedule
from schedules.target import target_named


@dataclass(frozen=True)
class Report:
    target: str
    kernels: list[KernelReport]
    """In the order of their launches."""
    declined: list[Declined]

    def __str__(self) -> str:
        return table(self.target, self.kernels, self.declined)

    def to_json(self) -> str:
        """Every field but the assembly, with each launch's operations and bytes."""
        data = {
            "target": self.target,
            "shared_bytes_limit": target_named(self.target).chip.shared_bytes_per_block,
            "kernels": [_kernel_data(kernel) for kernel in self.kernels],
            "declined": [dataclasses.asdict(each) for each in self.declined],
        }
        # JSON has no infinity, which is the time of a schedule that the cost model cannot price.
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)

    def to_html(self) -> str:
        """One page that needs no network and runs no script."""
        return page(target_named(self.target), self.kernels, self.declined)


def _kernel_data(kernel: KernelReport) -> dict[str, Any]:
    fields = {key: value for key, value in vars(kernel).items() if key != "assembly" and key[0] != "_"}
    return fields | {
        "schedule": _schedule_data(kernel.schedule),
        "runners_up": [{"schedule": _schedule_data(x), "predicted_us": us} for x, us in kernel.runners_up],
        "operations": kernel._work.operations,
        "moved_bytes": kernel._work.moved_bytes,
    }


def _schedule_data(schedule: Schedule) -> dict[str, Any]:
    return {"summary": str(schedule), **dataclasses.asdict(schedule)}
