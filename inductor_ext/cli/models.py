"""Make the model and the inputs that a command line names."""

import contextlib
import difflib
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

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
    step: Literal["forward", "decode", "train"] = "forward"
    layers: int | None = None

    def build(self, device: str) -> Workload:
        if ":" not in self.name or Path(self.name).is_dir():
            return _from_config(self, device)
        if self.batch or self.tokens or self.layers:
            raise BadInput(
                f"--batch, --tokens and --layers are for Hugging Face models; "
                f"{self.name} makes its own inputs"
            )
        if self.step == "decode":
            raise BadInput(f"--step decode is for Hugging Face models; have {self.name} return its own step")
        workload = _from_function(self, device)
        return _training(workload) if self.step == "train" else workload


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

    _refuse_quantised(model, config)
    if model.layers:
        _keep_first_layers(model, config.get_text_config(), model.layers)
    named = _architecture(model, config, transformers)
    with torch.device(device), _default_dtype(getattr(torch, model.dtype or DEFAULT_DTYPE)):
        network = (
            named(config)
            if named
            else transformers.AutoModel.from_config(config, dtype=torch.get_default_dtype())
        )
        inputs = _inputs(model, network)
        if model.step == "decode":
            return _decoding(model, network.eval(), inputs, transformers)
    if model.step == "forward":
        return Workload(network.eval(), (), inputs)
    if network.can_generate():
        inputs["labels"] = inputs["input_ids"]
    return _training(Workload(network.train(), (), inputs))


def _refuse_quantised(model: Model, config: Any) -> None:
    """transformers puts its quantised layers in while it loads the weights, and picks them by the GPU."""
    keys = ("quantization_config", "compression_config", "quantization")
    signs = [key for each in (config, config.get_text_config()) for key in keys if getattr(each, key, None)]
    signs += (file.name for file in Path(model.name).glob("*quant*_config.json"))
    if signs:
        raise BadInput(
            f"{model.name} is quantised ({signs[0]}), and its layers cannot be built without its weights. "
            f"Give module:function that loads it, or for the dense model a copy without {signs[0]}"
        )


def _keep_first_layers(model: Model, config: Any, count: int) -> None:
    """A list with an entry for each layer, such as their types, is cut too."""
    if (whole := getattr(config, "num_hidden_layers", 0)) < count or config.is_encoder_decoder:
        raise BadInput(f"--layers needs one stack of at least {count} layers, which {model.name} lacks")
    for name, value in vars(config).items():
        if "layer" in name and isinstance(value, list) and len(value) == whole:
            setattr(config, name, value[:count])
    config.num_hidden_layers = count


def _architecture(model: Model, config: Any, transformers: Any) -> Any:
    """The class that the configuration names, if it names one."""
    if not config.architectures:
        print(f"inductor-ext: {model.name} names no architecture, so it has no head here", file=sys.stderr)
        return None
    name = config.architectures[0] if isinstance(config.architectures, list) else config.architectures
    named = getattr(transformers, str(name), None)
    if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
        near = difflib.get_close_matches(str(name), dir(transformers), 1)
        raise BadInput(
            f"{model.name} names the architecture {name!r}, which this release of transformers lacks"
            + "".join(f"; did you mean {each}?" for each in near)
        )
    return named


def _decoding(model: Model, network: Any, prompt: Mapping[str, Any], transformers: Any) -> Workload:
    """One token for each sequence, against a static cache that is as long as the prompt."""
    if not network.can_generate() or network.config.is_encoder_decoder or "input_ids" not in prompt:
        raise BadInput(
            f"--step decode needs a decoder with a language-model head, and {model.name} is not one"
        )
    config, tokens = network.config.get_text_config(), prompt["input_ids"]
    cache = transformers.StaticCache(config=config, max_cache_len=tokens.shape[1])
    inputs = {"input_ids": tokens[:, :1].clone(), "past_key_values": cache, "use_cache": True}
    keys, values = _first_cached(network, inputs, cache)
    for layer in (each for each in cache.layers if isinstance(each, transformers.StaticLayer)):
        layer.lazy_initialization(keys, values)
    return Workload(network, (), inputs)


class _CacheReached(Exception):
    """Ends a call early. Its arguments are the keys and the values."""


def _first_cached(network: Any, inputs: Mapping[str, Any], cache: Any) -> tuple[torch.Tensor, ...]:
    """What the first layer puts in the cache, whose shapes a configuration does not always tell."""

    def stop(keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        raise _CacheReached(keys, values)

    try:
        with torch.no_grad(), mock.patch.object(cache, "update", stop):
            network(**inputs)
    except _CacheReached as reached:
        return reached.args
    raise BadInput(f"--step decode needs a cache of keys and values, and {type(network).__name__} fills none")


def _training(workload: Workload) -> Workload:
    """The backward pass starts from the model's loss, or else from the sum of its first output."""
    model = workload.fn

    def step(*args: Any, **kwargs: Any) -> None:
        loss_of(model(*args, **kwargs)).backward()

    def loss_of(result: Any) -> torch.Tensor:
        loss = getattr(result, "loss", None)
        return tree_leaves(result)[0].sum() if loss is None else loss

    return Workload(step, workload.args, workload.kwargs)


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
