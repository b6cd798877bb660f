"""The variables under which a Python process, and any that it starts, has the virtual GPU.

`LD_PRELOAD` puts the library of `native/` in the place of CUDA's runtime and driver. torch then finds an
entry point on `PYTHONPATH`, as it would another vendor's device, and through it calls `autoload`.
"""

import functools
import getpass
import hashlib
import os
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from schedules.target import target_named

VARIABLE = "VIRTUAL_GPU"
"""Names the target, in a process that has the virtual GPU."""

_ROOT = Path(__file__).parents[2]
_SOURCES = Path(__file__).with_name("native")
_ENTRY_POINT = "[torch.backends]\nvirtual_gpu = tests.virtual_gpu.environment:autoload\n"


def autoload():
    """torch calls this as it is imported. The rest can wait for the first use of CUDA."""
    import torch

    torch.cuda._lazy_call(_install)


def _install():
    from tests.virtual_gpu import aten, inductor, kernels

    aten.install()
    kernels.install()
    inductor.install()


def device_name(target):
    return f"Virtual {target.upper()}"


def variables(target):
    chip, folder = target_named(target).chip, _built()
    if chip.backend != "cuda":
        raise ValueError(f"the virtual GPU runs PTX, so it cannot be an {target}")
    limits = (
        chip.arch,
        chip.multiprocessors,
        chip.shared_bytes_per_block,
        chip.shared_bytes_per_multiprocessor,
        chip.registers_per_multiprocessor,
        chip.threads_per_multiprocessor,
        chip.l2_bytes,
    )
    default_cache = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    cache = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache))
    return {
        VARIABLE: target,
        "VIRTUAL_GPU_CHIP": " ".join(map(str, (*limits, device_name(target)))),
        "LD_PRELOAD": _ahead_of("LD_PRELOAD", folder / "libcuda.so.1"),
        "PYTHONPATH": _ahead_of("PYTHONPATH", _ROOT, folder),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "TRITON_LIBCUDA_PATH": str(folder),
        # With line information, a cubin holds the PTX that it was assembled from.
        "TRITON_DISABLE_LINE_INFO": "0",
        # What Inductor has "tuned" here must not reach a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "virtual_gpu"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # torch's own overrides of CUDA kernels, in Triton and other languages.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    }


def _ahead_of(variable, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


@functools.cache
def _built():
    """A folder with the library and the entry point. It appears whole, so processes may race to build it."""
    headers, sources = _header_folders(), sorted(_SOURCES.iterdir())
    inputs = [*sources, headers[0] / "cuda_runtime_api.h", Path(__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inductor_ext", "virtual_gpu")
    folder = cache / f"device-{digest}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _build(partial := Path(scratch, "device"), sources, headers)
            try:
                partial.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder


def _build(folder, sources, headers):
    (metadata := folder / "virtual_gpu-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: virtual-gpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINT)
    flags = ["-O2", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{x}" for x in headers)]
    c_files = [path for path in sources if path.suffix == ".c"]
    subprocess.run(["gcc", *flags, *c_files, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _header_folders():
    """The runtime's structures must be torch's own. Triton has the other headers that they include."""
    nvidia = find_spec("nvidia")
    runtimes = [
        Path(each, "cu13", "include") for each in (nvidia.submodule_search_locations if nvidia else ())
    ]
    if not (found := [each for each in runtimes if (each / "cuda_runtime_api.h").exists()]):
        raise RuntimeError("the virtual GPU needs torch's build for CUDA 13, which is pip's default")
    return [found[0], Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"]
