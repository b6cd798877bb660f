"""Small Hugging Face models, built from their configs. They share their sizes, and so many kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map_only

BATCH, TOKENS, VOCABULARY = 2, 16, 64
WIDTH, HEADS, KV_HEADS, MLP_WIDTH = 256, 4, 2, 512
"""A row is wider than a tile, as in real models, or a whole norm would fit in an epilogue."""

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    config: Callable[[int], Any]
    """Of a model with this many layers."""
    inputs: Callable[[], Inputs]

    def build(
        self, dtype: torch.dtype, layers: int = 1, device: str = "cpu"
    ) -> tuple[torch.nn.Module, Inputs]:
        """The same weights and inputs each time. Dropout is off."""
        torch.manual_seed(0)
        model = randomised(transformers.AutoModel.from_config(self.config(layers)))
        inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), self.inputs())
        return model.to(device, dtype).eval(), in_dtype(inputs, dtype)


def randomised(model: torch.nn.Module) -> torch.nn.Module:
    """Norm weights of one and biases of zero would hide a rewrite that drops or misplaces them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if (parameter == 1).all():
                parameter.uniform_(0.5, 1.5)
            elif (parameter == 0).all():
                parameter.normal_(std=0.2)
    return model


def in_dtype(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    floating = (name for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point())
    return inputs | {name: inputs[name].to(dtype) for name in floating}


def _tokens() -> torch.Tensor:
    return torch.randint(VOCABULARY, (BATCH, TOKENS))


def _text() -> Inputs:
    return {"input_ids": _tokens(), "use_cache": False}


def _config(model_type: str, layers: int, **settings: Any) -> Any:
    """Weights are large enough for attention to be far from uniform, so that wrong keys show."""
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_hidden_layers": layers,
        "initializer_range": WIDTH**-0.5,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return transformers.AutoConfig.for_model(model_type, **common | settings)


def decoder(model_type: str, **settings: Any) -> Architecture:
    sizes = {"intermediate_size": MLP_WIDTH, "num_key_value_heads": KV_HEADS, "head_dim": WIDTH // HEADS}
    return Architecture(lambda layers: _config(model_type, layers, **sizes | settings), _text)


def _gpt2(layers: int) -> Any:
    return _config("gpt2", layers, n_inner=MLP_WIDTH, n_positions=TOKENS)


def _bert(layers: int) -> Any:
    return _config("bert", layers, intermediate_size=MLP_WIDTH, max_position_embeddings=TOKENS)


def _vit(layers: int) -> Any:
    return _config("vit", layers, intermediate_size=MLP_WIDTH, image_size=16, patch_size=4)


def _t5(layers: int) -> Any:
    return _config("t5", layers, d_kv=WIDTH // HEADS, d_ff=MLP_WIDTH, num_decoder_layers=layers)


def _whisper(layers: int) -> Any:
    return _config(
        "whisper",
        layers,
        init_std=WIDTH**-0.5,
        num_mel_bins=8,
        max_source_positions=TOKENS,
        max_target_positions=TOKENS,
        encoder_ffn_dim=MLP_WIDTH,
        decoder_ffn_dim=MLP_WIDTH,
        decoder_layers=layers,
        decoder_attention_heads=HEADS,
        decoder_start_token_id=1,
    )


def _speech() -> Inputs:
    features = torch.randn(BATCH, 8, 2 * TOKENS)
    return {"input_features": features, "decoder_input_ids": _tokens(), "use_cache": False}


ARCHITECTURES = {
    "LLaMA": decoder("llama"),
    "Qwen2": decoder("qwen2"),
    "Qwen3": decoder("qwen3"),
    "Phi-3": decoder("phi3"),
    "GPT-2": Architecture(_gpt2, _text),
    "BERT": Architecture(_bert, lambda: {"input_ids": _tokens()}),
    "ViT": Architecture(_vit, lambda: {"pixel_values": torch.randn(BATCH, 3, 16, 16)}),
    "T5": Architecture(_t5, lambda: _text() | {"decoder_input_ids": _tokens()}),
    "Whisper": Architecture(_whisper, _speech),
}
