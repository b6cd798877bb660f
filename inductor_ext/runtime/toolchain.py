"""Triton's compiler, with no driver and no JIT."""

import contextlib
import hashlib
import linecache
import subprocess
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language import str_to_ty
from triton.runtime.cache import FileCacheManager, get_cache_manager

from inductor_ext.emit.source import Parameter, Source
from inductor_ext.errors import BuildError
from schedules.target import Chip
from schedules.units import VECTOR_BYTES

FILE_PREFIX = "<inductor_ext "
_CHECKSUM = "inductor_ext.sha256"

LANGUAGE_LOCK = threading.RLock()
"""Held to compile and to simulate, since Triton's interpreter patches `triton.language` for all threads."""


TRITON_GUARDS_SHARED_MEMORY = True
"""Every supported release puts a block barrier between conflicting accesses to shared memory, before an
arrival and after the wait for a store. The core tests find them in the PTX."""

TRITON_KEEPS_SLICES_ALIVE = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
"""Whether its allocator of tensor memory sees the reads of an accumulator's slices."""


_KNOBS_LOCK = threading.Lock()


class _AlwaysMissing(FileCacheManager):
    """Triton 3.6 reads an entry's list of files even if it is to compile anew, and fails on a damaged one."""

    def get_group(self, filename: str) -> None:
        return None


@contextlib.contextmanager
def replacing_cache_entries() -> Iterator[None]:
    with _KNOBS_LOCK, triton.knobs.compilation.scope(), triton.knobs.cache.scope():
        triton.knobs.compilation.always_compile = True
        triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or _AlwaysMissing
        yield


def _shared_layout(parameter: Parameter) -> Any:
    """The widest swizzle that a descriptor's blocks allow."""
    return gl.NVMMASharedLayout.get_default_for(list(parameter.block), str_to_ty(parameter.type, None))


def _type(parameter: Parameter, language: str) -> str:
    """Triton chooses a descriptor's layout itself, and Gluon is told."""
    if not parameter.block:
        return parameter.type
    layout = f",{_shared_layout(parameter)!r}" if language == "gluon" else ""
    return f"tensordesc<{parameter.type}{list(parameter.block)}{layout}>"


def load_module(text: str) -> dict[str, Any]:
    """Run a kernel's text. Triton reads functions back through `inspect`, so the text is put in its cache."""
    filename = f"{FILE_PREFIX}{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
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
    signature = {parameter.name: _type(parameter, source.language) for parameter in source.parameters}
    return triton.compile(
        (GluonASTSource if source.language == "gluon" else ASTSource)(
            load_module(source.text)[source.name], signature, attrs=attributes
        ),
        target=GPUTarget(
            chip.backend, int(chip.arch) if chip.backend == "cuda" else chip.arch, chip.warp_size
        ),
        options={
            "num_warps": source.warps,
            "num_stages": source.stages,
            "enable_fp_fusion": source.contracts,
            "debug": ".device_assert(" in source.text,
            "sanitize_overflow": False,
            "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
            **({"launch_pdl": True} if source.dependent else {}),
        },
    )


def require_intact(compiled: Any) -> None:
    """Triton trusts the files in its cache, so we keep a checksum beside those that are read as text."""
    stages = (compiled.asm[stage] for stage in ("ttgir", "ptx", "amdgcn") if stage in compiled.asm)
    checksum, cache = hashlib.sha256("".join(stages).encode()).hexdigest(), get_cache_manager(compiled.hash)
    if (path := cache.get_file(_CHECKSUM)) and not triton.knobs.compilation.always_compile:
        if Path(path).read_bytes() != checksum.encode():
            raise BuildError(f"the entry {Path(path).parent} of Triton's cache is damaged")
    else:
        with contextlib.suppress(OSError):  # A cache that is full of kernels may be read-only.
            cache.put(checksum.encode(), _CHECKSUM)


def cubin_of(compiled: Any) -> str:
    """Its path in Triton's cache."""
    return next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))


def sass_of(compiled: Any) -> str:
    """nvdisasm takes longer to start than a small kernel takes to compile, so its text is cached too.

    Its analysis of dataflow only labels jumps through a branch stack, which no GPU since Volta has.
    The compression's checksum tells a damaged file, in which no hazard would be found.
    """
    cache, name = (
        get_cache_manager(compiled.hash),
        f"{hashlib.sha256(compiled.asm['cubin']).hexdigest()}.sass.z",
    )
    if path := cache.get_file(name):
        with contextlib.suppress(zlib.error):
            return zlib.decompress(Path(path).read_bytes()).decode()
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", cubin_of(compiled)]
    sass = subprocess.run(command, capture_output=True, check=True).stdout
    with contextlib.suppress(OSError):  # A cache that is full of kernels may be read-only.
        cache.put(zlib.compress(sass), name)
    return sass.decode()
