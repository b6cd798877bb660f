"""A cache on disk that is shared, abandoned halfway, damaged or read-only."""

import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest
import torch
from triton.runtime.cache import FileCacheManager

from tests.support.harness import assert_accurate, compiled, in_float64, launches, randn, weight
from tests.support.process import Process, without_a_gpu


def layer(x, w):
    return (x @ w).relu()


def compile_and_check():
    torch.manual_seed(0)
    args = randn(40, 64), weight(64, 48)
    with launches() as seen:
        assert_accurate(compiled(layer)(*args), layer(*args), in_float64(layer, args))
    return [spec.name for spec in seen]


def in_a_process(cache, function=compile_and_check):
    with Process(without_a_gpu(cache)) as process:
        return process.call(function)


@pytest.mark.slow
def test_processes_share_a_cache_and_outlive_its_damage(tmp_path):
    with (
        Process(without_a_gpu(tmp_path)) as first,
        Process(without_a_gpu(tmp_path)) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        for process in (first, second):
            process.call(os.getpid)
        results = list(pool.map(lambda process: process.call(compile_and_check), (first, second)))
    [name] = results[0]
    assert results[1] == [name]

    def halve(files):
        assert files
        for file in files:
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])

    halve(list(tmp_path.glob("triton/**/*.cubin")))
    assert in_a_process(tmp_path) == [name]
    halve([file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".py"])
    assert in_a_process(tmp_path) == [name]


def die_while_compiling():
    put = FileCacheManager.put

    def put_and_die(self, data, filename, *args, **kwargs):
        path = put(self, data, filename, *args, **kwargs)
        if filename.endswith(".ptx"):
            os.kill(os.getpid(), signal.SIGKILL)
        return path

    with mock.patch.object(FileCacheManager, "put", put_and_die):
        compile_and_check()


@pytest.mark.slow
def test_a_process_that_is_killed_while_compiling_leaves_a_usable_cache(tmp_path):
    with pytest.raises(BrokenProcessPool):
        in_a_process(tmp_path, die_while_compiling)
    assert list(tmp_path.glob("triton/**/*.ptx"))
    assert len(in_a_process(tmp_path)) == 1


def compile_with_a_read_only_cache():
    """Permissions would not stop root, so the write itself is refused."""
    x = torch.randn(16, 16)
    with (
        mock.patch.object(FileCacheManager, "put", side_effect=PermissionError(13, "Permission denied")),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        torch.testing.assert_close(compiled(layer, claim="faster")(x, x), layer(x, x))
    return [str(each.message) for each in said if "Permission denied" in str(each.message)]


@pytest.mark.slow
def test_a_read_only_cache_is_named_once_and_inductor_takes_over(tmp_path):
    [message] = in_a_process(tmp_path, compile_with_a_read_only_cache)
    assert "Inductor compiles the whole graph instead" in message
