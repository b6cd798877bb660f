"""Follow the launches of our kernels, so that a fault or a hang can be put down to one of them."""

import contextlib
from unittest import mock

from benchmarks.run import device
from inductor_ext.kernel import Kernel

_MOST_KERNEL_SECONDS = 15


def intercepted(hook):
    """Each launch becomes `hook(spec, tensors, launch)`, and happens when the hook calls `launch()`."""
    call = Kernel.__call__

    def hooked(kernel, tensors, sizes):
        hook(kernel.spec, tensors, lambda: call(kernel, tensors, sizes))

    return mock.patch.object(Kernel, "__call__", hooked)


def run_alone(name, launch, link):
    """The device is idle before and after, so whatever goes wrong in between is this kernel's doing."""
    device.synchronize()
    link.suspect([name])
    launch()
    with link.within(_MOST_KERNEL_SECONDS):
        device.synchronize()
    link.suspect([])


@contextlib.contextmanager
def one_by_one(link):
    """Run each of our kernels alone, and collect their specs."""
    specs = []

    def hook(spec, tensors, launch):
        specs.append(spec)
        run_alone(spec.name, launch, link)

    with intercepted(hook):
        yield specs


def without_waiting(link):
    """For code whose streams must not be disturbed: each kernel becomes one more suspect."""
    names = []

    def hook(spec, tensors, launch):
        if spec.name not in names:
            names.append(spec.name)
            link.suspect(names)
        launch()

    return intercepted(hook)
