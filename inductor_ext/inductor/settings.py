"""Sort `torch.compile`'s mode and options into ours and Inductor's."""

import dataclasses
import difflib
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass

import schedules
from inductor_ext.options import Options

_NO_PYTHON_WRAPPER = ("cpp_wrapper", "fx_wrapper", "fallback_by_default")
_FOR_BATCH_INVARIANCE = {"emulate_precision_casts": True, "coordinate_descent_tuning": False}
"""Roundings must not depend on what is fused, and a matmul of one row must not be turned into a sum."""


def split_settings(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    own = [field.name for field in dataclasses.fields(Options)]
    given = {str(key).replace("-", "_"): value for key, value in (options or {}).items()}
    mode = given.pop("mode", mode)  # torch forbids `mode` beside `options`, so it may be one of them.
    if mode and mode not in (modes := list_mode_options()):
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    inductors = {**(list_mode_options(mode) if mode else {}), **given}
    ours = {key: inductors.pop(key) for key in own if key in inductors}
    known = config._config  # type: ignore[attr-defined]
    for key in inductors.keys() - known.keys():
        nearest = difflib.get_close_matches(key, own, 1, 0.7) or difflib.get_close_matches(
            key, [*own, *known], 1, 0
        )
        raise ValueError(f"unknown option {key!r}; did you mean {nearest[0]!r}?")
    for key, value in inductors.items():
        if config.get_type(key) is bool and not isinstance(value, bool):  # type: ignore[attr-defined]
            raise ValueError(f"the option {key} is True or False, not {value!r}")
    parsed = Options(**ours)
    return parsed, inductors | (_FOR_BATCH_INVARIANCE if parsed.batch_invariant else {})


def setting(patches: Mapping[str, Any], key: str) -> Any:
    """One of Inductor's settings, as it will be during the compile."""
    return patches.get(key, getattr(config, key, None))


def lacks_python_wrapper(patches: Mapping[str, Any]) -> str | None:
    """The reason to leave a graph alone, if there is one."""
    key = next((key for key in _NO_PYTHON_WRAPPER if setting(patches, key)), None)
    return key and f"{key} is set, and the kernels are launched from Inductor's Python wrapper"


def users_passes(patches: Mapping[str, Any], hook: str = "post_grad_custom_pre_pass") -> list[Any]:
    """What the user has put on a hook that one of our passes needs."""
    passes = setting(patches, hook) or []
    return list(passes) if isinstance(passes, list | tuple) else [passes]


def uuids_of(passes: Iterable[Any]) -> list[Any]:
    return [each.uuid() if isinstance(each, CustomGraphPass) else None for each in passes]


def compile_threads() -> int:
    return config.compile_threads or os.cpu_count() or 1


@functools.cache
def source_digest() -> str:
    """For the keys of caches, so that no result of another release of this package is found."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(schedules.__file__).parent):
        for file in sorted([*package.rglob("*.py"), *package.rglob("*.toml")]):
            digest.update(file.read_bytes())
    return digest.hexdigest()
