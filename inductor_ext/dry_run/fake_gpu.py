"""Let torch trace and schedule for a GPU that is not there.

Dynamo and autograd would reach for a driver if they saw CUDA tensors, so they see CPU tensors. Each ATen
graph is then relabelled, and Inductor is told of the target's limits.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils._triton
import triton
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.utils import checkpoint
from torch.utils._pytree import tree_map, tree_map_only
from triton.backends.compiler import GPUTarget

from schedules.target import Chip

CUDA = torch.device("cuda", 0)
_RNG_STATE_BYTES = 16
_NEAREST_CAPABILITY = 90
"""For a chip that is not NVIDIA's, since this torch may be built for CUDA."""


@contextlib.contextmanager
def meta_as_cpu() -> Iterator[None]:
    """On the meta device torch has no autocast and no fused attention, so its fakes pass for the CPU's."""
    create = FakeTensor.__new__

    def on_cpu(value: Any) -> Any:
        return (
            torch.device("cpu") if isinstance(value, torch.device | str) and str(value) == "meta" else value
        )

    def created(*args: Any, **kwargs: Any) -> FakeTensor:
        return create(*map(on_cpu, args), **{key: on_cpu(value) for key, value in kwargs.items()})

    def assigned(tensor: FakeTensor, name: str, value: Any) -> None:
        """The fake of a view is given its device afterwards."""
        Tensor.__setattr__(tensor, name, on_cpu(value) if name == "fake_device" else value)

    with (
        mock.patch.object(FakeTensor, "__new__", staticmethod(created)),
        mock.patch.object(FakeTensor, "__setattr__", assigned),
        # Checkpointing would find that a weight which it saved has changed its device.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda tensor: {}),
    ):
        yield


@contextlib.contextmanager
def fused_attention_with_dropout() -> Iterator[None]:
    """A GPU's fused attention takes dropout. For the CPU's, torch would write the attention out."""
    aten, composite = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
    op = aten.scaled_dot_product_attention.default

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **more: Any,
    ) -> Tensor:
        fits = query.is_cpu and query.ndim == 4 and query.shape[-1] == value.shape[-1]
        learns_its_mask = attn_mask is not None and attn_mask.requires_grad
        if not (dropout_p and fits) or learns_its_mask:
            return op._op_dk(composite, query, key, value, attn_mask, dropout_p, is_causal, **more)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=more.get("scale"))[0]

    with mock.patch.dict(op.py_kernels, {composite: attention}), mock.patch.object(op, "_dispatch_cache", {}):
        yield


@contextlib.contextmanager
def recurrent_layers_on_fakes(mode: FakeTensorMode, on_use: Callable[[], None]) -> Iterator[None]:
    """These ops compare their weights' device with their input's, before the weights have become fakes."""

    def faked(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else mode.from_tensor(tensor)

    def call(op: Callable[..., Any], *args: Any) -> Any:
        on_use()
        return op(*tree_map_only(Tensor, faked, args))

    names = ("lstm", "gru", "rnn_tanh", "rnn_relu")
    ops = {name: torch.compiler.disable(functools.partial(call, getattr(torch._VF, name))) for name in names}
    with mock.patch.dict(vars(torch._VF), {} if torch._dynamo.config.allow_rnn else ops):
        yield


@contextlib.contextmanager
def cuda_autocast_on_cpu(on_use: Callable[[bool], None]) -> Iterator[None]:
    """`autocast("cuda")`, whether it is in force already or is yet to be made, applies to CPU tensors.

    `on_use` is told whether each is enabled.
    """
    initialise, cuda_dtype = torch.autocast.__init__, torch.get_autocast_dtype("cuda")

    @functools.wraps(initialise)
    def initialised(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or cuda_dtype
            initialise(self, device_type, dtype, *args, **kwargs)
            on_use(self._enabled)
        else:
            initialise(self, device_type, dtype, *args, **kwargs)

    with (
        mock.patch.object(torch.autocast, "__init__", initialised),
        torch.autocast("cuda") if torch.is_autocast_enabled("cuda") else contextlib.nullcontext(),
    ):
        yield


def properties_of(chip: Chip) -> SimpleNamespace:
    """As `torch.cuda.get_device_properties` gives them."""
    major, minor = divmod(int(chip.arch) if chip.backend == "cuda" else _NEAREST_CAPABILITY, 10)
    return SimpleNamespace(
        name=chip.name,
        gcnArchName=chip.arch,
        major=major,
        minor=minor,
        multi_processor_count=chip.multiprocessors,
        total_memory=80 << 30,
        regs_per_multiprocessor=chip.registers_per_multiprocessor,
        max_threads_per_multi_processor=chip.threads_per_multiprocessor,
        max_threads_per_block=1024,
        warp_size=chip.warp_size,
        L2_cache_size=chip.l2_bytes,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=chip.shared_bytes_per_block,
        shared_memory_per_multiprocessor=chip.shared_bytes_per_multiprocessor,
    )


@contextlib.contextmanager
def believing_in(chip: Chip) -> Iterator[None]:
    """Answer what Inductor asks about a GPU. `torch.cuda.is_available()` is left as it is."""
    properties = properties_of(chip)
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * properties.major + properties.minor, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
    )
    answers = {
        (torch.cuda, "get_device_properties"): properties,
        (torch.cuda, "current_device"): 0,
        (torch.cuda, "get_rng_state"): torch.zeros(_RNG_STATE_BYTES, dtype=torch.uint8),
        (CudaInterface, "get_device_properties"): properties,
        (CudaInterface.Worker, "get_device_properties"): properties,
        (CudaInterface, "is_available"): True,
        (CudaInterface, "is_bf16_supported"): True,
        (CudaInterface, "device_count"): 1,
        # Nothing will be compiled, and torch 2.11 can hang at exit on workers that have only just started.
        (AsyncCompile, "use_process_pool"): False,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_the_device)
        for (owner, name), answer in answers.items():
            stack.enter_context(mock.patch.object(owner, name, functools.partial(_answer, answer)))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        _forget_the_device()
        yield


def _answer(answer: Any, *args: Any, **kwargs: Any) -> Any:
    return answer


def _forget_the_device() -> None:
    """A later compile for a real GPU must not find answers about this one in torch's caches."""
    DeviceProperties.create.cache_clear()
    for module in (torch.utils._triton, torch._inductor.utils):
        for name, value in vars(module).items():
            if isinstance(value, functools._lru_cache_wrapper) and not name.startswith("__"):
                value.cache_clear()


def moved_to_cuda(module: GraphModule, inputs: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """Relabel a graph in place. Returns its inputs, and its constants, which have become the last of them."""
    constants = _lift_constants(module)
    if constants:
        inputs = [*inputs, *map(detect_fake_mode(inputs).from_tensor, constants)]  # type: ignore[union-attr]
    moved: dict[FakeTensor, FakeTensor] = {}

    def move(value: Any) -> Any:
        if isinstance(value, torch.device):
            return CUDA
        if not isinstance(value, FakeTensor):
            return value
        if value not in moved:
            with in_kernel_invocation_manager(value.fake_mode):
                meta = value.detach()
            moved[value] = FakeTensor(value.fake_mode, meta, CUDA)
        return moved[value]

    for each in module.modules():
        if isinstance(each, GraphModule):
            for node in each.graph.nodes:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), move)
                for key in node.meta.keys() & {"val", "eager_input_vals"}:
                    node.meta[key] = tree_map(move, node.meta[key])
            each.recompile()
    return [move(each) for each in inputs], constants


def _lift_constants(module: GraphModule) -> list[Tensor]:
    """A real tensor cannot be relabelled."""
    graph, constants = module.graph, list[Tensor]()
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        if isinstance(value, Tensor):
            with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
                lifted = graph.placeholder(f"constant_{len(constants)}")
            node.replace_all_uses_with(lifted, propagate_meta=True)
            graph.erase_node(node)
            constants.append(value)
    return constants
