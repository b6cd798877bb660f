"""A worker's process: it does the jobs that the pool sends, and tells the pool what it is waiting for.

It is run as a script, and imports nothing of the package, so that only a job that needs torch waits for it.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection

from filelock import FileLock

SUSPECT, LIMIT, READY, RESULT = "suspect", "limit", "ready", "result"


class Link:
    """A job's side of its connection to the pool."""

    def __init__(self, connection: Connection, lock_file: str) -> None:
        self._connection, self._lock = connection, FileLock(lock_file)
        self.queued_seconds = 0.0
        """How long this worker has waited for turns on the GPU."""

    def suspect(self, kernels: Iterable[str], traits: Iterable[str] = ()) -> None:
        """Name the kernels to blame for a fault or a hang from now on."""
        self._connection.send((SUSPECT, (tuple(kernels), tuple(sorted(traits)))))

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """The job has hung if this block takes longer."""
        self._connection.send((LIMIT, seconds))
        yield
        self._connection.send((LIMIT, None))

    @contextlib.contextmanager
    def gpu_turn(self) -> Iterator[None]:
        """For the little GPU work of a compile. One worker has a turn at a time."""
        began = time.perf_counter()
        with self._lock:
            self.queued_seconds += time.perf_counter() - began
            yield

    def wait_until_alone(self) -> None:
        """From when this returns until the job ends, no other worker uses the GPU or a core."""
        self._connection.send((READY, None))
        self._connection.recv()


def _die_with_the_pool(lifeline: int) -> None:
    """The pool holds the other end of standard input, which closes even if the pool is killed."""
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(descriptor: int, lock_file: str) -> None:
    # A duplicate, because pytest redirects standard input.
    threading.Thread(target=_die_with_the_pool, args=(os.dup(0),), daemon=True).start()
    connection = Connection(descriptor)
    link = Link(connection, lock_file)
    with contextlib.suppress(EOFError):
        while True:
            work = connection.recv()
            connection.send((RESULT, work(link)))


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
