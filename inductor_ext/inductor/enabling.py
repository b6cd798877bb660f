"""Switch the backend on for compiles that someone else starts: a trainer, `generate` or a server."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any
from unittest import mock

from torch._inductor import compile_fx, config
from torch.fx import GraphModule

from inductor_ext.inductor.backend import settings_for
from inductor_ext.inductor.settings import source_digest, split_settings

VARIABLE = "INDUCTOR_EXT_ENABLE"
_IS_COMPILING = ContextVar("is_compiling", default=False)


def enable(options: Mapping[str, Any] | None = None) -> contextlib.AbstractContextManager[Any]:
    """Have every Inductor compile in this process use our passes: from now on, or within a `with` block.

    `options` are ours and Inductor's, and a compile's own settings come before them.

    This wraps Inductor's entry point instead of changing its settings. Those belong to one thread, a caller's
    own pass would replace ours in them, and a backward pass that is compiled after the block would lack them.
    """
    ours, defaults = split_settings(None, options)
    inductors = compile_fx.compile_fx

    @functools.wraps(inductors)
    def with_our_passes(graph: GraphModule, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if _IS_COMPILING.get():  # Inductor applies its settings, and then calls its entry point again.
            return inductors(graph, inputs, *args, **kwargs)
        given = kwargs.get("config_patches") or {}
        patches = {**given, **defaults} if ours.batch_invariant else {**defaults, **given}
        kwargs["config_patches"] = settings_for(graph, inputs, ours, patches) or given
        token = _IS_COMPILING.set(True)
        try:
            return inductors(graph, inputs, *args, **kwargs)
        finally:
            _IS_COMPILING.reset(token)

    undo = contextlib.ExitStack()
    undo.enter_context(mock.patch.object(compile_fx, "compile_fx", with_our_passes))
    return undo


def enable_from_environment() -> None:
    """The plug-in that vLLM and SGLang load in each of their processes. It does nothing unless asked."""
    text = os.environ.get(VARIABLE, "").strip()
    if text in ("", "0"):
        return
    try:
        options = {} if text == "1" else json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{VARIABLE} is 1, or options as a JSON object, not {text!r}: {error}") from None
    if not isinstance(options, dict):
        raise ValueError(f"{VARIABLE} is 1, or options as a JSON object, not {text!r}")
    enable(options)
    # vLLM keys its own cache on Inductor's settings, less the passes. This setting is for versions of code.
    version = {"inductor_ext": f"{source_digest()} {json.dumps(options, sort_keys=True)}"}
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | version
