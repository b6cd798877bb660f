"""Look at what Inductor itself generates around our kernels."""

import contextlib
import re
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering

_LAUNCH = re.compile(
    r"^\s+(?:\w+ = )?((?:cpp_fused\w*|triton_\w+\.run|extern_kernels\.\w+|torch\.ops\.[\w.]+))\(", re.M
)


@contextlib.contextmanager
def inductors_kernels():
    """Collects the calls that are not ours in each wrapper that is generated."""
    found = []

    def note(code):
        found.extend(_LAUNCH.findall(code))

    with (
        mock.patch.object(GraphLowering, "save_output_code", note),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield found
