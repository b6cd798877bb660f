"""The result of `explain`."""

import dataclasses
import json
from typing import Any

from inductor_ext.codegen.strategies import Schedule
from inductor_ext.report.contents import Contents, headline, machine_of
from inductor_ext.report.page import page
from inductor_ext.report.records import KernelReport
from inductor_ext.report.table import table


class Report(Contents):
    def __str__(self) -> str:
        return table(self)

    def to_json(self) -> str:
        """Every field but the assembly, with each launch's operations and bytes."""
        data = {
            "summary": headline(self),
            "target": self.target,
            "calibrated": self.calibrated,
            "totals": dataclasses.asdict(self.totals),
            "inductors_totals": dataclasses.asdict(self.inductors_totals),
            "differences": [dataclasses.asdict(each) for each in self.differences],
            "above_roofline": [dataclasses.asdict(each) for each in self.above_roofline],
            "notes": self.notes,
            "shared_bytes_limit": machine_of(self).chip.shared_bytes_per_block,
            "kernels": [_kernel_data(kernel) for kernel in self.kernels],
            "declined": [dataclasses.asdict(each) for each in self.declined],
        }
        # JSON has no infinity, which is the time of a schedule that the cost model cannot price.
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)

    def to_html(self) -> str:
        """One page that needs no network and runs no script."""
        return page(self)


def _kernel_data(kernel: KernelReport) -> dict[str, Any]:
    fields = {key: value for key, value in vars(kernel).items() if key != "assembly" and key[0] != "_"}
    return fields | {
        "schedule": _schedule_data(kernel.schedule),
        "runners_up": [
            {"schedule": _schedule_data(x), "predicted_us": us, "rejected": dict(kernel.rejected).get(x)}
            for x, us in kernel.runners_up
        ],
        "rejected": [{"schedule": _schedule_data(x), "reason": reason} for x, reason in kernel.rejected],
        "operations": kernel._work.operations,
        "moved_bytes": kernel._work.moved_bytes,
    }


def _schedule_data(schedule: Schedule) -> dict[str, Any]:
    return {"summary": str(schedule), **dataclasses.asdict(schedule)}
