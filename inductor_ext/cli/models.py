"""Make the model and the inputs that a command line names."""

import contextlib
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

DEFAULT_DTYPE, DEFAULT_TOKENS = "float16", 512


class BadInput(Exception):
    """The message says all that the user needs to put it right."""


@dataclass(frozen=True)
class Workload:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Model:
    """`name` is `module:function`, or a Hugging Face model's name or folder."""

    name: str
    dtype: str | None = None
    batch: int | None = None
    tokens: int | None = None

    def build(self, device: str) -> Workload:
        if ":" not in self.name or Path(self.name).is_dir():
            return _from_config(self, device)
        if self.batch or self.tokens:
            raise BadInput(
                f"--batch and --tokens are for Hugging Face models; {self.name} makes its own inputs"
            )
        return _from_function(self, device)


def _from_function(model: Model, device: str) -> Workload:
    module, _, name = model.name.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise BadInput(
            f"{model.name} is not module:function; for build in nets/tiny.py, write nets.tiny:build"
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does.
    with torch.device(device):
        function = pkgutil.resolve_name(model.name)
        if not callable(function):
            raise BadInput(f"{model.name} is a {type(function).__name__}, not a function")
        result = function()
    args: tuple[Any, ...]
    match result:
        case (fn, Mapping() as kwargs) if callable(fn):
            args = ()
        case (fn, torch.Tensor() as tensor) if callable(fn):
            args, kwargs = (tensor,), {}
        case (fn, [*given]) if callable(fn):
            args, kwargs = tuple(given), {}
        case _:
            raise BadInput(
                f"{model.name} must return (model, inputs), where inputs is a tensor, a tuple or a dict; "
                f"it returned a {type(result).__name__}"
            )
    if model.dtype:
        dtype = getattr(torch, model.dtype)
        fn = fn.to(dtype) if isinstance(fn, torch.nn.Module) else fn
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
        )
    return Workload(fn, args, kwargs)


def _from_config(model: Model, device: str) -> Workload:
    """Only the configuration is fetched. Off the meta device, the weights are random."""
    path = Path(model.name)
    if path.suffix == ".py":
        raise BadInput(f"{model.name} is a file; name a function in it, as in {path.stem}:build")
    if (path.exists() or model.name.startswith((".", "/"))) and not (path / "config.json").is_file():
        raise BadInput(f"{model.name} is not a folder with a config.json")
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise BadInput(
            f"{model.name} is not module:function, and a Hugging Face model needs the package transformers "
            f"({error}): pip install transformers"
        ) from error
    try:
        config = transformers.AutoConfig.from_pretrained(model.name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise BadInput(f"cannot read a Hugging Face configuration for {model.name}: {cause}") from error

    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device(device), _default_dtype(getattr(torch, model.dtype or DEFAULT_DTYPE)):
        network = (
            named(config)
            if named
            else transformers.AutoModel.from_config(config, dtype=torch.get_default_dtype())
        )
        return Workload(network.eval(), (), _inputs(model, network))


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Unlike a later cast, this spares the buffers that a model keeps in float32."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _inputs(model: Model, network: Any) -> dict[str, Any]:
    config, batch = network.config, model.batch or 1
    if network.main_input_name == "pixel_values" and not config.is_encoder_decoder:
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        return {"pixel_values": torch.randn(batch, getattr(config, "num_channels", 3), *sides)}
    if network.main_input_name != "input_ids":
        raise BadInput(
            f"{model.name} takes {network.main_input_name}, which cannot be made up; "
            "write a function that returns the model and its inputs, and give module:function"
        )
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or sys.maxsize
    tokens = model.tokens or min(DEFAULT_TOKENS, positions)
    if tokens > positions:
        raise BadInput(f"{model.name} takes at most {positions} tokens, not {tokens}")
    names = ["input_ids"] + ["decoder_input_ids"] * config.is_encoder_decoder
    inputs: dict[str, Any] = {name: torch.randint(text.vocab_size, (batch, tokens)) for name in names}
    if "use_cache" in inspect.signature(network.forward).parameters:
        inputs["use_cache"] = False
    return inputs
