"""The private parts of torch and Triton that a compile relies on, checked while it can still turn back."""

import pkgutil
from typing import Any

_MODULES = ("inductor_ext.inductor.graph_pass", "inductor_ext.inductor.joint_pass", "inductor_ext.kernel")
"""Their imports name the classes and functions. The table has what would be missed only when it is used."""

_MEMBERS = {
    "torch._inductor.config": (
        *("post_grad_custom_pre_pass", "inplace_buffers"),
        *("padding_stride_threshold", "padding_alignment_bytes"),
    ),
    "torch._inductor.inductor_prims": ("seeds", "lookup_seed", "random"),
    "torch._inductor.lowering": ("empty_strided", "view"),
    "torch._inductor.ir": ("MutationOutput", "NoneLayout"),
    "torch._inductor.ir:ExternKernel": ("realize_input", "require_exact_strides", "unwrap_storage"),
    "torch._inductor.ir:Buffer": ("get_output_spec", "get_inputs_that_alias_output", "codegen_reference"),
    "torch._inductor.ir:Operation": ("get_origins",),
    "torch._inductor.graph:GraphLowering": ("get_buffer", "graph_inputs_original", "register_operation"),
    "torch._inductor.scheduler:Scheduler": ("current_node", "mutation_real_name", "nodes"),
    "torch._inductor.scheduler:BaseSchedulerNode": (
        *("node", "get_nodes", "last_usage", "used_or_aliased_buffer_names"),
    ),
    "torch._inductor.codegen.wrapper:AllocateLine": ("node", "scheduler_node_index"),
    "torch._inductor.codegen.wrapper:FreeIfNotReusedLine": ("scheduler_node_index",),
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen": (
        *("header", "lines", "can_reuse", "codegen_inplace_reuse", "codegen_python_sizevar"),
    ),
    "triton.compiler:CompiledKernel": ("__getitem__", "run", "function", "packed_metadata", "src"),
    "triton.backends.nvidia.driver:CudaDriver": ("get_current_stream", "launcher_cls"),
    "triton.backends.nvidia.driver:CudaLauncher": ("signature", "tensordesc_meta"),
    "triton.backends.nvidia.driver:make_tensordesc_arg": ("elem_size",),
}


def require_insides() -> None:
    """Raises `ImportError` or `AttributeError`, which names what is missing."""
    for path, names in _MEMBERS.items():
        owner = pkgutil.resolve_name(path)
        for name in names:
            if not (hasattr(owner, name) or _mentions(owner, name)):
                raise AttributeError(f"{path} has no {name}")
    for module in _MODULES:
        pkgutil.resolve_name(module)


def _mentions(owner: Any, name: str) -> bool:
    """An instance's attribute or a dict's key shows only in the code of a function, or of methods."""
    methods = (each for base in getattr(owner, "__mro__", ()) for each in vars(base).values())
    codes = (getattr(each, "__code__", None) for each in (owner, *methods))
    return any(name in code.co_names or name in code.co_consts for code in codes if code)
