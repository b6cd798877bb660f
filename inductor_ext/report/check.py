"""Look for races and deadlocks in a kernel, without a GPU."""

from dataclasses import replace

from inductor_ext.report.records import KernelReport
from inductor_ext.simulate.launch import check_synchronisation


def check(kernel: KernelReport, source: str | None = None) -> None:
    """Raise `SyncError` if one of `explain`'s kernels is not synchronised correctly.

    `source` is an edited `kernel.source` to check in its place. It is Python, and it is executed.
    """
    if not isinstance(kernel, KernelReport):
        raise TypeError(f"kernel is one of explain(...).kernels, not a {type(kernel).__name__}")
    if not isinstance(source, str | None):
        raise TypeError(f"source is the kernel's text, not a {type(source).__name__}")
    emitted, call = kernel._launch
    if source is not None and f"def {emitted.name}(" not in source:
        raise ValueError(f"the source does not define {emitted.name}")
    check_synchronisation(replace(emitted, text=source or kernel.source), call)
