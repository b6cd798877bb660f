"""Every launch passes through here, to run at once or to be captured into a CUDA graph.

Running at once is only one of the orders that a GPU may choose. So a launch is refused if it shares memory
with one on another stream that it has not waited for, and either of them writes it.

Within a stream, each kernel is opened as early as CUDA allows. A dependent one starts once the one before has
signalled, so after early signals a whole chain is open. The emulator refuses whatever ours touch before they
wait. Any other kernel is taken to be dependent, and to load at once all that its predecessor does not write.
"""

import collections
import itertools
import threading
from dataclasses import replace

from tests.virtual_gpu import library
from tests.virtual_gpu.recording import RECORDER

_REMEMBERED_LAUNCHES = 1024
"""Of each stream."""

_LOCK = threading.Lock()
_GRAPHS = collections.defaultdict(list)
_OPEN = {}
"""By stream, the launches that may still be running when the next one starts."""
_HISTORY = collections.defaultdict(dict)
"""By capture and then by stream, the last launches with their numbers. Capture 0 is what really ran."""


class StreamHazard(RuntimeError):
    """On a GPU, the result would depend on which of two kernels is ahead."""


def submit(launch, work):
    """`work()` must hold addresses and no CUDA tensor, as a graph's node does."""
    capture = library.capture(launch.stream)
    with _LOCK:
        _check_order(launch, _HISTORY[capture])
    if capture:
        _GRAPHS[capture].append((launch, work))
    else:
        _run(launch, work)


def _run(launch, work):
    before = _OPEN.pop(launch.stream, [])
    still_open = before if launch.dependent or launch.kind != "ours" else []
    for earlier in still_open[:-1] if launch.kind != "ours" else ():
        if any(itertools.starmap(overlap, itertools.product(launch.reads, earlier.writes))):
            raise StreamHazard(
                f"{launch.name} may load what {earlier.name} is still writing, "
                f"since {still_open[-1].name} signals before it waits"
            )
    RECORDER.launched(replace(launch, open_before=len(still_open)))
    signalled_early = work() is True
    if launch.dependent:
        _OPEN[launch.stream] = [*still_open[-_REMEMBERED_LAUNCHES:] * signalled_early, launch]


def replay(graph, stream):
    for launch, work in _GRAPHS[graph]:
        submit(replace(launch, stream=stream, cuda_graph=graph), work)


def _check_order(launch, history):
    number = library.count_launch(launch.stream)
    for stream, earlier in history.items():
        awaited = library.awaited(launch.stream, stream)
        for other_number, other in reversed(earlier):
            if other_number <= awaited:
                break
            if clash := _clash(launch, other):
                raise StreamHazard(
                    f"{launch.name} on stream {launch.stream} {clash[0]} memory that {other.name} on stream "
                    f"{stream} {clash[1]}, and has not waited for it"
                )
    if launch.stream not in history:
        history[launch.stream] = collections.deque(maxlen=_REMEMBERED_LAUNCHES)
    history[launch.stream].append((number, launch))


def _clash(launch, other):
    for ours, theirs in (("writes", "writes"), ("writes", "reads"), ("reads", "writes")):
        if any(itertools.starmap(overlap, itertools.product(getattr(launch, ours), getattr(other, theirs)))):
            return ours, theirs
    return None


def overlap(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)
