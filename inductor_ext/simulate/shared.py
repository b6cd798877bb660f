"""Shared memory and mbarriers, with happens-before tracked.

Each access is an event with a bit of its own. What a partition *knows* is the set of events that are
sure to have finished, as an integer. Two accesses race if one writes and the later does not know of the
earlier, however they happened to be timed in this run.
"""

from dataclasses import dataclass, field

from inductor_ext.errors import SyncError
from inductor_ext.simulate.interpreter import Line


@dataclass(frozen=True)
class Event:
    what: str
    line: Line
    bit: int
    asynchronous: bool
    """The copy engine or the tensor cores do it, through the asynchronous proxy."""

    @property
    def fenced(self) -> int:
        """The bit for a proxy fence having followed this access by threads."""
        return self.bit << 1

    def __str__(self) -> str:
        return f"the {self.what} at {self.line}"


@dataclass
class Slot:
    """What has happened to one slot of a buffer."""

    name: str
    last_write: Event | None = None
    reads: list[Event] = field(default_factory=list)
    mbarrier: "Mbarrier | None" = None

    def read(self, event: Event, known: int) -> None:
        if self.last_write is None:
            raise SyncError(f"{event} reads {self.name} before anything has written it")
        self._require_order(self.last_write, event, known)
        self.reads.append(event)

    def write(self, event: Event, known: int) -> None:
        for earlier in filter(None, [self.last_write, *self.reads]):
            self._require_order(earlier, event, known)
        self.last_write, self.reads = event, []

    def _require_order(self, earlier: Event, later: Event, known: int) -> None:
        if not known & earlier.bit:
            raise SyncError(f"race on {self.name}: {later} does not wait for {earlier}")
        if later.asynchronous and not earlier.asynchronous and not known & earlier.fenced:
            raise SyncError(f"no fence_async_shared lies between {earlier} and {later}")


class Mbarrier:
    """A phase completes when all its arrivals have come and all the bytes that it expects have landed."""

    def __init__(self, name: str, count: int) -> None:
        self.name, self._count, self._arrivals, self._bytes = name, count, 0, 0
        self._completed, self._gathered, self._expectation = 0, 0, ""
        self.released = 0
        """What those who arrived for the completed phases knew."""

    def has_passed(self, parity: int) -> bool:
        """One bit cannot tell a phase from the one two before it."""
        return self._completed % 2 != parity

    def arrive(self, count: int, known: int, line: Line, expected_bytes: int = 0) -> None:
        if self._arrivals + count > self._count:
            raise SyncError(f"{line} arrives on {self.name}, whose phase {self}")
        self._arrivals += count
        if expected_bytes:
            self._expectation = f" that {line} expects"
        self.land(-expected_bytes, known)

    def land(self, landed_bytes: int, known: int) -> None:
        self._bytes -= landed_bytes
        self._gathered |= known
        if self._arrivals == self._count and self._bytes == 0:
            self._completed, self._arrivals, self.released = self._completed + 1, 0, self._gathered

    def __str__(self) -> str:
        if self._arrivals < self._count:
            return f"has {self._arrivals} of {self._count} arrivals, with parity {self._completed % 2}"
        gap = f"{self._bytes} bytes fewer" if self._bytes > 0 else f"{-self._bytes} bytes more"
        return f"has all its arrivals, but {gap} than the byte count{self._expectation}"
