"""Triton's compiler, with no driver and no JIT."""

import hashlib
import linecache
import threading
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from inductor_ext.emit.source import Source
from schedules.target import Chip
from schedules.units import VECTOR_BYTES

LANGUAGE_LOCK = threading.RLock()
"""Held to compile and to simulate, since Triton's interpreter patches `triton.language` for all threads."""


def load_module(text: str) -> dict[str, Any]:
    """Run a kernel's text. Triton reads functions back through `inspect`, so the text is put in its cache."""
    filename = f"<inductor_ext {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "inductor_ext_kernel"}
    exec(compile(text, filename, "exec"), namespace)
    return namespace


def compile_source(source: Source, chip: Chip) -> Any:
    """Triton's `CompiledKernel`, from its disk cache if it is there. Nothing is loaded on a device."""
    attributes = {
        (position,): [["tt.divisibility", VECTOR_BYTES]]
        for position, parameter in enumerate(source.parameters)
        if parameter.aligned
    }
    signature = {parameter.name: parameter.type for parameter in source.parameters}
    return triton.compile(
        ASTSource(load_module(source.text)[source.name], signature, attrs=attributes),
        target=GPUTarget(
            chip.backend, int(chip.arch) if chip.backend == "cuda" else chip.arch, chip.warp_size
        ),
        options={
            "num_warps": source.warps,
            "num_stages": source.stages,
            "enable_fp_fusion": source.contracts,
            "debug": "tl.device_assert(" in source.text,
            "sanitize_overflow": False,
        },
    )
