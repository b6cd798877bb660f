"""Run a marked test in a process that has the virtual GPU, under a pytest of that process's own.

A test marked `virtual_gpu` always goes there, and one marked `gpu` if there is no GPU.
"""

import contextlib
import io

import pytest
import torch

from tests.virtual_gpu import gpu

_ARGUMENTS = (
    *("-m", "", "--capture=sys", "--disable-plugin-autoload", "-p", "no:cacheprovider"),
    *("-p", "no:unraisableexception"),  # It collects garbage again and again, which takes seconds.
)


def target_for(item):
    """The virtual GPU that a test needs and this process is not, if any."""
    if mark := item.get_closest_marker("virtual_gpu"):
        target = mark.args[0] if mark.args else "h100"
        return None if target == gpu.target_here() else target
    return "h100" if item.get_closest_marker("gpu") and not torch.cuda.is_available() else None


def run_on(target, item):
    """Ends as the test ended there."""
    test = f"{item.path}::{item.nodeid.partition('::')[2]}"
    outcome, text = gpu.call_on(target, _run_here, test, str(item.config.rootpath))
    if outcome == "skipped":
        pytest.skip(text)
    if outcome != "passed":
        pytest.fail(f"On the virtual {target}:\n{text}", pytrace=False)
    print(text, end="")


class _Reports(list):
    def pytest_runtest_logreport(self, report):
        self.append(report)


def _run_here(test, root):
    reports, terminal = _Reports(), io.StringIO()
    with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
        # The caller's pytest knows whether a failure is expected.
        pytest.main([test, "--runxfail", f"--rootdir={root}", *_ARGUMENTS], plugins=[reports])
    for report in reports:
        if report.failed:
            return "failed", report.longreprtext + report.capstdout
        if report.skipped:
            return "skipped", report.longrepr[-1]
    return ("passed", reports[-1].capstdout) if reports else ("failed", terminal.getvalue())
