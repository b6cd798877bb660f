"""Work for the pool's tests. It needs no torch, so a worker starts at once."""

import os
import signal
import threading
import time


class Result:
    """Becomes a real one when it is unpickled, since importing that imports torch."""

    def __init__(self, outcome, detail=""):
        self._fields = outcome, detail

    def __reduce__(self):
        return _real_result, self._fields


def _real_result(outcome, detail):
    from inductor_ext.measure import job

    return job.Result(job.Outcome(outcome), detail)


def _log(file, event):
    with file.open("a") as stream:
        stream.write(f"{event}\n")


def passes(link):
    return Result("passed", str(os.getpid()))


def faults(link):
    link.suspect(["matmul_faulty"])
    return Result("crashed", str(os.getpid()))


def dies(link):
    link.suspect(["matmul_deadly"])
    os.kill(os.getpid(), signal.SIGKILL)


def hangs_in_a_kernel(link):
    link.wait_until_alone()
    link.suspect(["matmul_endless"])
    with link.within(0.1):
        threading.Event().wait()


def never_ends(link):
    threading.Event().wait()


def holds_open(fifo, link):
    with fifo.open("w"):
        threading.Event().wait()


def compiles_and_times(log, name, link):
    _log(log, f"compile {name}")
    time.sleep(0.05)
    _log(log, f"compiled {name}")
    link.wait_until_alone()
    _log(log, f"time {name}")
    time.sleep(0.05)
    _log(log, f"timed {name}")
    return Result("passed")


def meets(mine, others, link):
    """Ends only if the other job runs at the same time."""
    mine.touch()
    while not others.exists():
        time.sleep(0.01)
    return Result("passed")
