"""One block of a Gluon kernel: partitions that take turns, and the asynchronous work that they start."""

import collections
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from inductor_ext.errors import SyncError
from inductor_ext.simulate.interpreter import Line, current_line
from inductor_ext.simulate.shared import Event, Mbarrier


@dataclass(frozen=True)
class Timing:
    """An MMA or a store always counts as running until it is waited for."""

    early: bool = False
    """Loads land at once. Otherwise they land only when no partition can go on."""
    workers_first: bool = True


@dataclass(eq=False)
class Partition:
    name: str
    known: int = 0
    unfenced: int = 0
    mmas: collections.deque[Event] = field(default_factory=collections.deque)
    stores: collections.deque[Event] = field(default_factory=collections.deque)
    waiting: tuple[Mbarrier, int, Line] | None = None
    last_wait: Line | None = None
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    @property
    def can_run(self) -> bool:
        return self.waiting is None or self.waiting[0].has_passed(self.waiting[1])

    def __str__(self) -> str:
        assert self.waiting is not None
        mbarrier, parity, line = self.waiting
        return f"{self.name} waits at {line} with parity {parity} on {mbarrier.name}, whose phase {mbarrier}"

    def retire(self, queue: collections.deque[Event], pending: int) -> None:
        while len(queue) > pending:
            self.known |= queue.popleft().bit


class _Abandoned(BaseException):
    """Unwinds a partition after another has failed."""


class Block:
    def __init__(self, timing: Timing) -> None:
        self._timing, self.current = timing, Partition("the kernel")
        self._next_bit = 1
        self._asynchronous: list[Event] = []
        self._loads: collections.deque[Callable[[], None]] = collections.deque()
        self._running: list[Partition] = []
        self._handed_back = threading.Semaphore(0)
        self._error: BaseException | None = None

    def event(self, what: str, asynchronous: bool) -> Event:
        """Threads' own accesses are ordered at once: Triton puts the block barriers between them."""
        event = Event(what, current_line(), self._next_bit, asynchronous)
        self._next_bit <<= 2
        if asynchronous:
            self._asynchronous.append(event)
        else:
            self.current.known |= event.bit
            self.current.unfenced |= event.fenced
        return event

    def start_load(self, land: Callable[[], None]) -> None:
        self._loads.append(land)
        if self._timing.early:
            self._loads.pop()()

    def wait(self, mbarrier: Mbarrier, parity: int) -> None:
        me, line = self.current, current_line()
        if parity not in (0, 1):
            raise SyncError(f"{line} waits with parity {parity}, but a phase is 0 or 1")
        me.waiting = mbarrier, parity, line
        if self._running:
            self._handed_back.release()
            self._await_turn(me)
        else:
            self._next([me])
        me.known, me.waiting, me.last_wait = me.known | mbarrier.released, None, line

    def _await_turn(self, partition: Partition) -> None:
        partition.turn.acquire()
        if self._error:
            raise _Abandoned

    def _next(self, partitions: Sequence[Partition]) -> Partition:
        while not (ready := next((each for each in partitions if each.can_run), None)):
            if not self._loads:
                raise SyncError(f"deadlock: {'; '.join(map(str, partitions))}")
            self._loads.popleft()()
        return ready

    def specialize(self, functions: Sequence[tuple[str, Callable[[], object]]]) -> None:
        """Each partition is a thread, and only one runs at a time. All start and end at a barrier."""
        parent = self.current
        partitions = [Partition(name, parent.known) for name, _ in functions]
        self._running = partitions[:: -1 if self._timing.workers_first else 1]
        threads = [
            threading.Thread(target=self._run, args=(partition, function), daemon=True)
            for partition, (_, function) in zip(partitions, functions, strict=True)
        ]
        for thread in threads:
            thread.start()
        try:
            while self._running and not self._error:
                self.current = self._next(self._running)
                self.current.turn.release()
                self._handed_back.acquire()
        except BaseException as error:
            self._error = error
        for partition, thread in zip(partitions, threads, strict=True):
            partition.turn.release()
            thread.join()
            parent.known |= partition.known
        if self._error:
            raise self._error
        self.current = parent

    def _run(self, partition: Partition, function: Callable[[], object]) -> None:
        try:
            self._await_turn(partition)
            with np.errstate(all="ignore"):
                function()
            self._running.remove(partition)
        except _Abandoned:
            pass
        except SyncError as error:
            hint = f". The last wait of {partition.name} was at {partition.last_wait}" * bool(
                partition.last_wait
            )
            self._error = SyncError(f"{error}{hint}")
        except BaseException as error:
            self._error = error
        self._handed_back.release()

    def finish(self) -> None:
        for event in self._asynchronous:
            if not self.current.known & event.bit:
                raise SyncError(f"{event} may still be in flight when the kernel exits")
