"""Take the place of each of ATen's CUDA kernels in torch's dispatcher.

Everything above a kernel stays CUDA's own: autocast, autograd, composite ops and the choice of attention.
"""

import functools
import warnings
from numbers import Number

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.virtual_gpu import library, streams
from tests.virtual_gpu.aten.attention import ATTENTION
from tests.virtual_gpu.aten.substitutes import LAYOUTS, SUBSTITUTES
from tests.virtual_gpu.memory import on_host, span, unobserved
from tests.virtual_gpu.recording import RECORDER, Launch

aten = torch.ops.aten

_LAUNCH_NOTHING = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor"),
}
_LAUNCH_FROM_COMPOSITES = ("copy_", "convolution", "convolution_backward", "ldexp.Tensor")
"""These have one kernel for all devices, which finds CUDA's without the dispatcher."""
_TAKE_CPU_TENSORS = {"copy_", "index", "_index_put_impl_"}
_CPU, _META = torch.device("cpu"), torch.device("meta")
_OVERRIDES = torch.library.Library("aten", "IMPL")


def install():
    run = torch.compiler.disable(_run)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    with warnings.catch_warnings(action="ignore"):  # Of the kernels that are overridden.
        for name in (*names, *_LAUNCH_FROM_COMPOSITES):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if not (op.is_view or packet in _LAUNCH_NOTHING):
                _OVERRIDES.impl(op, functools.partial(run, op), "CUDA", allow_override=True)
    torch._C._cuda_sleep = lambda cycles: None


class _Op:
    """How the CPU computes one overload."""

    def __init__(self, op):
        self.op, self.name = op, op.overloadpacket.__name__
        arguments = list(enumerate(op._schema.arguments))
        self._written = [(i, x.name) for i, x in arguments if x.alias_info and x.alias_info.is_write]
        self._takes_tensor = [isinstance(x.type, torch.TensorType) for _, x in arguments]
        self._returned = [x.alias_info is not None for x in op._schema.returns]
        self._is_random = torch.Tag.nondeterministic_seeded in op.tags
        self._substitute = ATTENTION.get(op) or SUBSTITUTES.get(op.overloadpacket)
        on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
        if not (self._substitute or on_cpu):
            self._substitute = decomposition_table.get(op) or self._refuse
        self.has_cpu_layout = self._substitute is None

    def _refuse(self, *args, **kwargs):
        raise NotImplementedError(f"the virtual GPU cannot compute {self.op}: see tests/virtual_gpu/aten")

    def written(self, args, kwargs):
        given = [args[i] if i < len(args) else kwargs.get(name) for i, name in self._written]
        return _tensors(given)

    def fresh(self, results):
        """Those of the op's results that are not its arguments."""
        return [
            None if aliases else x for x, aliases in zip(self._listed(results), self._returned, strict=True)
        ]

    def returned(self, fresh, args, kwargs):
        written = iter(self.written(args, kwargs))
        results = [next(written) if aliases else x for x, aliases in zip(fresh, self._returned, strict=True)]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _listed(self, results):
        return results if len(self._returned) > 1 else [results] * len(self._returned)

    def _accepting(self, args):
        """The number in `x % 2` is a tensor to the dispatcher, and reaches Python as a number again."""
        pairs = zip(args, self._takes_tensor, strict=False)
        has_number = any(takes_tensor and isinstance(x, Number) for x, takes_tensor in pairs)
        return self.op.overloadpacket if has_number else self.op

    def predict(self, args, kwargs):
        """The results and the written arguments as meta tensors, which have CUDA's layouts."""
        args, kwargs = _moved((args, kwargs), _META, _as_meta)
        return LAYOUTS.get(self.op, self._accepting(args))(*args, **kwargs), self.written(args, kwargs)

    def compute(self, args, kwargs, generator):
        if not self._is_random:
            return self._compute(args, kwargs)
        # The CPU draws the numbers, from a state that CUDA's generator decides and then moves on from.
        offset, state = generator.get_offset(), torch.get_rng_state()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        try:
            return self._compute(args, kwargs)
        finally:
            if not torch.equal(torch.get_rng_state(), _state_of(torch.initial_seed())):
                generator.set_offset(offset + 4)
            torch.set_rng_state(state)

    def _compute(self, args, kwargs):
        if self._substitute is None:
            return self._accepting(args)(*args, **kwargs)
        outs = {name for _, name in self._written if name in kwargs}
        results = self._substitute(*args, **{name: x for name, x in kwargs.items() if name not in outs})
        for out, result in zip(self.written((), kwargs), self._listed(results), strict=False):
            out.resize_(result.shape).copy_(result)
        return results


_described = functools.cache(_Op)


def _run(overload, *args, **kwargs):
    op = _described(overload)
    with unobserved():
        tensors, written = _tensors((args, kwargs)), op.written(args, kwargs)
        device = _device_of(op, tensors, kwargs)
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        if op.name == "copy_" and not all(each.is_cuda for each in tensors):
            _wait_for_transfer(device, *args, **kwargs)
        generators = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
        generator = next(generators, torch.cuda.default_generators[device.index])

        if op.has_cpu_layout and not library.capture(stream):
            host_args, host_kwargs = _moved((args, kwargs), _CPU, on_host)
            results = op.fresh(op.compute(host_args, host_kwargs, generator))
            for target, result in zip(written, op.written(host_args, host_kwargs), strict=True):
                if _fit(target, result):
                    on_host(target).copy_(result)
            outputs, compute = _allocated(results, device), lambda: results
        else:
            outputs = _allocated(_laid_out(op, args, kwargs, written), device)
            host_args, host_kwargs = _moved((args, kwargs), _CPU, on_host)

            def compute():
                return op.fresh(op.compute(host_args, host_kwargs, generator))

        destinations = tree_map_only(torch.Tensor, on_host, outputs)
        reads, writes = (_spans(each) for each in (tensors, written + _tensors(outputs)))
        launch = Launch("extern", op.name, stream, reads, writes)
        streams.submit(launch, functools.partial(_store, compute, destinations))
        return op.returned(outputs, args, kwargs)


def _laid_out(op, args, kwargs, written):
    """The fresh results' layouts, without computing anything. An `out` argument gets its shape."""
    if op.name.endswith("_") and not op.name.endswith("__"):
        return op.fresh(written[0])
    results, resized = op.predict(args, kwargs)
    for target, result in zip(written, resized, strict=True):
        _fit(target, result)
    return op.fresh(results)


def _store(compute, destinations):
    with unobserved():
        for destination, result in zip(destinations, compute(), strict=True):
            if result is not None:
                for to, value in zip(_tensors(destination), _tensors(result), strict=False):
                    to.copy_(value)


def _fit(target, result):
    """Resize an `out` argument as the op resized its alias. Says whether that was needed."""
    if target.shape == result.shape:
        return False
    target.resize_(result.untyped_storage().nbytes() // result.itemsize).as_strided_(
        result.shape, result.stride()
    )
    return True


def _allocated(results, device):
    def like(tensor):
        # A CPU kernel may return a view with gaps or repeats, where CUDA's allocates.
        layout = tensor if tensor.is_meta or 0 not in tensor.stride() else tensor.contiguous()
        return RECORDER.allocated(
            torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=device)
        )

    return tree_map_only(torch.Tensor, like, results)


def _device_of(op, tensors, kwargs):
    devices = {x.device for x in tensors if x.is_cuda or (x.ndim and op.name not in _TAKE_CPU_TENSORS)}
    if len(devices) > 1 and op.name != "copy_":
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op.name} found {found}")
    device = next((x.device for x in tensors if x.is_cuda), None) or kwargs["device"]
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _wait_for_transfer(device, destination, source, non_blocking=False):
    if not non_blocking:
        torch.cuda.current_stream(device).synchronize()


def _moved(tree, device, move):
    def moved(leaf):
        if isinstance(leaf, torch.Tensor):
            return move(leaf) if leaf.is_cuda or (device is _META and leaf.ndim) else leaf
        if isinstance(leaf, torch.device):
            return device
        return None if isinstance(leaf, torch.Generator) else leaf

    return tree_map(moved, tree)


def _as_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _spans(tensors):
    return tuple(span(each) for each in tensors if each.is_cuda)


def _state_of(seed):
    return torch.Generator().manual_seed(seed).get_state()
