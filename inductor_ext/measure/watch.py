"""Follow the launches of our kernels, so that a fault or a hang can be put down to one of them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch import Tensor

from inductor_ext.codegen import pipeline
from inductor_ext.kernel import Kernel
from inductor_ext.measure import device
from inductor_ext.measure.worker import Link
from inductor_ext.region.op import Spec

_MOST_KERNEL_SECONDS = 15

Hook = Callable[[Spec, Sequence[Tensor], Callable[[], None]], None]


def intercepted(hook: Hook) -> contextlib.AbstractContextManager[Any]:
    """Each launch becomes `hook(spec, tensors, launch)`, and happens when the hook calls `launch()`."""
    call = Kernel.__call__

    def hooked(kernel: Kernel, tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> None:
        hook(kernel.spec, tensors, lambda: call(kernel, tensors, sizes))

    return mock.patch.object(Kernel, "__call__", hooked)


def run_alone(name: str, launch: Callable[[], Any], link: Link, traits: Iterable[str] = ()) -> None:
    """The device is idle before and after, so whatever goes wrong in between is this kernel's doing."""
    device.synchronize()
    link.suspect([name], traits)
    launch()
    with link.within(_MOST_KERNEL_SECONDS):
        device.synchronize()
    link.suspect([])


def traits_of_traced(spec: Spec) -> frozenset[str]:
    return pipeline.build(spec, pipeline.traced_variant(spec), spec.hints).traits


@contextlib.contextmanager
def one_by_one(link: Link) -> Iterator[list[Spec]]:
    """Run each of our kernels alone, and collect their specs."""
    specs: list[Spec] = []

    def hook(spec: Spec, tensors: Sequence[Tensor], launch: Callable[[], None]) -> None:
        specs.append(spec)
        run_alone(spec.name, launch, link, traits_of_traced(spec))

    with intercepted(hook):
        yield specs


def without_waiting(link: Link) -> contextlib.AbstractContextManager[Any]:
    """For code whose streams must not be disturbed: each kernel becomes one more suspect."""
    names: list[str] = []

    def hook(spec: Spec, tensors: Sequence[Tensor], launch: Callable[[], None]) -> None:
        if spec.name not in names:
            names.append(spec.name)
            link.suspect(names)
        launch()

    return intercepted(hook)
