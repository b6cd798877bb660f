"""A Python process of its own, for patches and libraries that cannot be taken back."""

import multiprocessing
import os
import pickle
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from inductor_ext.errors import BuildWarning


def without_a_gpu(cache):
    """The environment of a process in which Inductor and Triton keep their caches under `cache`."""
    return {
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": os.path.join(cache, "triton"),
    }


class Process(ProcessPoolExecutor):
    def __init__(self, environment):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._environment = environment

    def call(self, function, *args, **kwargs):
        """Run a module-level function there. What it returns or raises comes back."""
        # The first call starts the process, which multiprocessing gives our `sys.path` in place of its own.
        added = filter(None, self._environment.get("PYTHONPATH", "").split(os.pathsep))
        with (
            mock.patch.dict(os.environ, self._environment),
            mock.patch.object(sys, "path", [*sys.path, *added]),
        ):
            future = self.submit(_pickled_result, function, args, kwargs)
        return pickle.loads(future.result())


def _pickled_result(function, args, kwargs):
    """Left to multiprocessing, tensors would travel in shared memory, of which containers have little."""
    warnings.simplefilter("error", BuildWarning)
    return pickle.dumps(function(*args, **kwargs))
