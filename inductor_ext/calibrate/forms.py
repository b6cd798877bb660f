"""The forms that our kernels take, each with a program that brings it out. A new form is one row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_ext.measure import pairs, programs, served, served_attention
from inductor_ext.measure.programs import bias_gelu, bias_relu, gated, int8_weights, softmax

Inputs = Callable[[], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Form:
    name: str
    function: Callable[..., Any]
    inputs: Inputs
    """Draws the arguments, on torch's default device."""
    traits: tuple[str, ...]
    """A kernel has this form if it has all of these. `codegen/traits.py` gives a kernel's."""
    options: Mapping[str, object] = field(default_factory=dict)
    """For our backend, beside `claim="all"`."""
    tf32: bool = False
    """Torch's setting for float32 products allows TF32."""

    @property
    def all_options(self) -> dict[str, object]:
        return {"claim": "all", **self.options}


_F16, _BF16, _F32, _INT8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
_GLUON = {"gluon": True}


def _random(*shapes: tuple[int, ...], dtype: torch.dtype = _F16) -> Inputs:
    """Every matrix but the first is scaled like a weight of `nn.Linear`."""

    def draw(position: int, shape: tuple[int, ...]) -> Tensor:
        if dtype == _INT8:
            return torch.randint(-128, 128, shape, dtype=dtype)
        is_weight = position > 0 and len(shape) > 1
        return torch.randn(shape, dtype=dtype) * (shape[-1] ** -0.5 if is_weight else 1)

    return lambda: tuple(draw(position, shape) for position, shape in enumerate(shapes))


def _linear(m: int, n: int, k: int, dtype: torch.dtype = _F16) -> Inputs:
    """An input, a weight and a bias."""
    return _random((m, k), (n, k), (n,), dtype=dtype)


def _exact_in_tf32() -> tuple[Tensor, ...]:
    """Triton truncates an operand where the library may round it. These lose nothing either way."""
    return tuple(each.float() for each in _linear(1024, 1024, 512)())


def _rows(rows: int, length: int) -> Inputs:
    return _random((rows, length), dtype=_BF16)


def _computed_operand(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.tanh(), weight).relu()


def _norm_then_linear(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    return F.linear(programs.rms_norm(x, gain), weight)


def _norm_then_gated(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return gated(programs.rms_norm(x, gain), gate, up)


def _linear_norm_linear(x: Tensor, first: Tensor, gain: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    hidden = x + F.linear(x, first)
    return hidden, _norm_then_linear(hidden, gain, second)


def _layer_norm_then_linear(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    return F.linear(F.layer_norm(x, gain.shape, gain), weight)


def _siblings(x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    return F.linear(x, query), F.linear(x, key), F.linear(x, value)


def _rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = F.linear(x, weight).unflatten(1, (-1, 64)).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _cache_write(x: Tensor, weight: Tensor, cache: Tensor, positions: Tensor) -> Tensor:
    cache[positions] = F.linear(x, weight)
    return cache


def _cache_inputs() -> tuple[Tensor, ...]:
    return *_random((16, 576), (192, 576), (512, 192))(), torch.randperm(512)[:16]


def _norm_inputs(m: int, n: int, k: int, dtype: torch.dtype = _F16) -> Inputs:
    return _random((m, k), (k,), (n, k), dtype=dtype)


def _producer_inputs(dtype: torch.dtype, rows: int = 1024, width: int = 576) -> Inputs:
    return _random((rows, width), (width, width), (width,), (1536, width), dtype=dtype)


def _query_and_key(x: Tensor, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return _rotary(x, query, cos, sin), _rotary(x, key, cos, sin)


def _attention_inputs(rows: int, width: int) -> Inputs:
    return _random((rows, width), (2048, width), (512, width), (rows, 1, 32), (rows, 1, 32))


def _chain(x: Tensor, weight: Tensor) -> Tensor:
    """Each launch starts while the one before runs, and later outputs reuse the memory of earlier ones."""
    for _ in range(6):
        x = F.linear(x, weight).tanh()
    return x


def _projection_and_norm(x: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    return programs.rms_norm(F.linear(x, weight), gain)


def _in_a_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    positions = torch.arange(q.shape[2], device=q.device)
    gaps = positions[:, None] - positions
    return F.scaled_dot_product_attention(q, k, v, (gaps >= 0) & (gaps < 600), enable_gqa=True)


def _on_a_cache(q: Tensor, k: Tensor, v: Tensor, filled: Tensor) -> Tensor:
    kept = torch.arange(k.shape[2], device=k.device)[None] < filled
    return F.scaled_dot_product_attention(q, k, v, kept, enable_gqa=True)


def _gated_layers(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(gated(x, gate, up), down)


def _causal_gradient(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As a backward pass has it: two inner products of different operands, and a loop along the queries."""
    return ((q @ k.mT).sigmoid() * (k @ v.mT)).tril().mT @ q


def _causal_sums(q: Tensor, k: Tensor) -> Tensor:
    return (q @ k.mT).float().square().tril().sum(-1)


def _adapted(x: Tensor, weight: Tensor, low: Tensor, up: Tensor) -> Tensor:
    return (F.linear(x, weight) + F.linear(low, up) * 2).to(x.dtype)


def _adapter_inputs(dtype: torch.dtype) -> Inputs:
    layer = _random((2000, 2048), (4096, 2048), dtype=_BF16)
    adapter = _random((2000, 8), (4096, 8), dtype=dtype)
    return lambda: (*layer(), *adapter())


def _heads(queries: int, keys: int, width: int, *filled: int) -> Inputs:
    """Sixteen heads of queries, on four of keys and values."""

    def draw() -> tuple[Tensor, ...]:
        q = torch.randn(1, 16, queries, width, dtype=_BF16)
        k, v = torch.randn(2, 1, 4, keys, width, dtype=_BF16)
        return q, k.clone(), v.clone(), *map(torch.tensor, filled)

    return draw


def _under_a_mask(q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, kept, enable_gqa=True)


def _masked_heads() -> tuple[Tensor, ...]:
    """Three documents are packed into one sequence."""
    documents = torch.arange(1100) // 400
    return *_heads(1100, 1100, 64)(), documents[:, None] == documents


# fmt: off
FORMS = (
    # Matmuls, by how they multiply.
    Form("wgmma", bias_gelu, _linear(2000, 2040, 1002), ("pointers", "wgmma")),
    Form("mma-sync", bias_relu, _linear(16, 64, 128), ("mma.sync",)),
    Form("float32", bias_relu, _linear(500, 512, 256, _F32), ("float32",)),
    Form("tf32", bias_relu, _exact_in_tf32, ("tf32",), tf32=True),
    Form("int8", lambda a, b: torch._int_mm(a, b.t()) + 1, _random((1024, 512), (768, 512), dtype=_INT8),
         ("int8",)),
    Form("gemv", _norm_then_gated, _random((1, 2048), (2048,), *[(1000, 2048)] * 2, dtype=_BF16),
         ("gemv", "statistic in the loop")),
    Form("gemv-rotary", _query_and_key, _attention_inputs(2, 2560), ("gemv", "column swap")),
    Form("gemv-int8-weights", int8_weights, programs.matmul(int8_weights, 1, 1024, 4096).inputs,
         ("gemv", "converted operand")),
    Form("gemv-float32", bias_relu, _linear(60, 250, 256, _F32), ("gemv", "float32")),
    # By how their operands arrive.
    Form("tma", bias_gelu, _linear(4000, 4088, 1000), ("tma",)),
    Form("tma-gated", gated, _random((4000, 1024), (2048, 1024), (2048, 1024)),
         ("tma", "several accumulators")),
    Form("tma-siblings-rotary", _query_and_key, _attention_inputs(4000, 2048), ("tma", "side by side")),
    Form("tma-residual-and-sums", _linear_norm_linear, _producer_inputs(_BF16, 4096, 1024),
         ("tma", "reducing epilogue")),
    Form("dependent-chain", _chain, _random((2, 4096), (4096, 4096)), ("dependent launch",)),
    Form("split-then-rotary", _query_and_key, _attention_inputs(16, 16384), ("second stage of a split K",)),
    Form("split-then-norm", _projection_and_norm, _random((4, 14336), (2048, 14336), (2048,)),
         ("rows", "input read at several places")),
    Form("computed-operand", _computed_operand, _random((1024, 768), (768, 768)), ("computed operand",)),
    Form("int8-weights", int8_weights, programs.matmul(int8_weights, 16, 4096, 4096).inputs,
         ("converted operand",)),
    Form("padded-operand", bias_relu, _linear(2047, 3073, 4095), ("padded copy",)),
    Form("split-k", bias_relu, _linear(64, 128, 32768), ("pointers", "split")),
    Form("batched", lambda a, b: (a @ b.mT).relu(), _random((12, 500, 64), (12, 512, 64)), ("batched",)),
    # By what is fused with them.
    Form("folded-norm-in-a-pass", _norm_then_linear, _norm_inputs(128, 256, 256), ("statistic in a pass",)),
    Form("folded-norm-in-the-loop", _norm_then_linear, _norm_inputs(1024, 1536, 576, _BF16),
         ("statistic in the loop",)),
    Form("folded-layer-norm", _layer_norm_then_linear, _norm_inputs(16, 256, 256), ("statistic in a pass",)),
    Form("producers-sums-float16", _linear_norm_linear, _producer_inputs(_F16),
         ("reducing epilogue", "float16")),
    Form("producers-sums-bfloat16", _linear_norm_linear, _producer_inputs(_BF16),
         ("reducing epilogue", "bfloat16")),
    Form("gated", gated, _random((16, 576), (1536, 576), (1536, 576)), ("pointers", "several accumulators")),
    Form("siblings", _siblings, _random((128, 576), (576, 576), (192, 576), (192, 576)),
         ("pointers", "side by side")),
    Form("rotary", _rotary, _random((512, 576), (576, 576), (512, 1, 32), (512, 1, 32)), ("column swap",)),
    Form("cache-write", _cache_write, _cache_inputs, ("scatter",)),
    Form("thin-product-float32", _adapted, _adapter_inputs(_F32), ("thin product",)),
    Form("thin-product-bfloat16", _adapted, _adapter_inputs(_BF16), ("thin product",)),
    Form("scoring", programs.token_losses, programs.head_inputs(2000, 512, 16000),
         ("reducing epilogue", "online_softmax")),
    Form("top-k-by-groups", pairs.top_scores, _random((100, 256), (20000, 256)),
         ("reducing epilogue", "max")),
    Form("top-k-of-a-router", pairs.top_scores, _random((100, 256), (64, 256)), ("argmax",)),
    Form("sampling", pairs.sampled_token, _random((30, 256), (8000, 256)), ("random numbers",)),
    # By what their weights are.
    Form("fp8-weights", served.fp8_weights, served.fp8_weights_inputs(16, 4096, 4096), ("FP8 operand",)),
    Form("four-bit-bytes", served.four_bit_weights, served.four_bit_inputs(16, 4096, 4096), ("planes",)),
    Form("four-bit-words-skinny", served.four_bit_weights, served.four_bit_inputs(8, 4096, 4096, torch.int32),
         ("planes",)),
    Form("four-bit-words", served.four_bit_weights, served.four_bit_inputs(100, 4096, 4096, torch.int32),
         ("packed operand",)),
    Form("four-bit-columns", served.column_packed_weights, served.column_packed_inputs(16, 4096, 1024),
         ("planes",)),
    Form("four-bit-table", served.table_weights, served.table_inputs(16, 4096, 4096),
         ("packed operand", "gathered operand")),
    Form("mxfp4", served_attention.mxfp4_weights, served_attention.mxfp4_inputs(16, 1024, 2048),
         ("packed operand", "gathered operand")),
    Form("fp8-product", served.fp8_product, served.fp8_product_inputs(2000, 4096, 2048), ("promoted",)),
    Form("fp8-product-skinny", served.fp8_product, served.fp8_product_inputs(16, 8192, 2048),
         ("promoted", "mma.sync")),
    Form("fp8-product-fast", served.fast_fp8_product, served.fp8_product_inputs(2000, 4096, 512),
         ("float8_e4m3fn",)),
    Form("fp8-product-blocks", served.fp8_product, served.block_scaled_inputs(2048, 4096, 2048),
         ("scaled steps",)),
    Form("gathered-experts", served.gathered_experts, served.gathered_inputs(8, 1536, 2048, 16),
         ("gathered operand", "batched")),
    Form("groups-of-few-rows", served.layer_of_experts, served.experts_inputs(16, 1024, 512, 32, 4),
         ("groups of rows", "mma.sync")),
    Form("groups-of-many-rows", served.layer_of_experts, served.experts_inputs(2000, 1024, 512, 8, 2),
         ("groups of rows", "wgmma")),
    Form("split-float32", bias_relu, _linear(2000, 2048, 1000, _F32), ("split_float32",),
         {"split_float32": True}),
    # Nested products.
    Form("chain", pairs.narrow_layers, _random((9000, 64), (1000, 64), (64, 1000)), ("keys", "no softmax")),
    Form("chain-deep", pairs.narrow_layers, _random((9000, 520), (250, 520), (24, 250)),
         ("keys", "inner loop")),
    Form("chain-of-three", pairs.narrow_layers, _random((9000, 64), (56, 64), (200, 56), (16, 200)),
         ("products ahead of the loop",)),
    Form("chain-gated", _gated_layers, _random((9000, 64), (200, 64), (200, 64), (64, 200)), ("gate",)),
    Form("chain-transposed", _causal_gradient, _random(*[(12, 1000, 64)] * 3),
         ("gate", "input read at several places")),
    Form("all-pairs", pairs.gaussian_sum, _random((3000, 3), (1000, 3), (1000, 3), dtype=_F32),
         ("all pairs",)),
    Form("statistics-along-keys", _causal_sums, _random(*[(12, 1000, 64)] * 2), ("statistics alone",)),
    Form("attention-window", _in_a_window, _heads(2000, 2000, 128), ("keys", "wgmma")),
    Form("attention-short", _in_a_window, _heads(50, 50, 64), ("keys", "mma.sync")),
    Form("attention-decoding", _on_a_cache, _heads(1, 4096, 128, 3001), ("keys", "split")),
    Form("attention-merge", _on_a_cache, _heads(1, 1000, 64, 700), ("second stage of split keys",)),
    Form("attention-on-pages", served_attention.on_pages, served_attention.pages_inputs(4, 1024, 16),
         ("keys", "gathered keys")),
    Form("attention-on-a-latent", served_attention.on_a_latent, served_attention.latent_inputs(2, 500, 16),
         ("online_softmax", "gate", "inner loop")),
    Form("attention-under-a-mask", _under_a_mask, _masked_heads, ("keys", "bounds for each row")),
    # Reductions.
    Form("state-in-place", served_attention.delta_rule, served_attention.delta_inputs(4, 8),
         ("update in place",)),
    Form("shifted-window", served_attention.short_convolution, served_attention.convolution_inputs(16, 2000),
         ("update in place",)),
    Form("row-in-a-warp", softmax, _rows(8, 256), ("rows", "within a warp")),
    Form("row-across-warps", softmax, _rows(1024, 8000), ("rows", "across warps", "on chip")),
    Form("streamed-softmax", softmax, _rows(512, 100_003), ("streamed", "max")),
    Form("streamed-variance", lambda x: F.layer_norm(x, x.shape[1:]), _rows(512, 100_000),
         ("streamed", "sum")),
    Form("odd-rows", softmax, _rows(1024, 4099), ("peeled",)),
    Form("split-row", softmax, _rows(4, 2**21), ("rows", "split")),
    Form("leading-axis", lambda x: x.sum(0), _rows(512, 16384), ("across rows",)),
    Form("column-sums", programs.layer_norm_backward,
         programs.reduction(programs.layer_norm_backward, 8192, 1024).inputs, ("column sums",)),
    # Synchronised by hand.
    Form("gluon-matmul", bias_gelu, _linear(4000, 2040, 1000), ("ring",), _GLUON),
    Form("gluon-gated", gated, _random((4000, 1024), (2048, 1024), (2048, 1024)),
         ("ring", "several accumulators"), _GLUON),
    Form("gluon-siblings-rotary", _query_and_key, _attention_inputs(4000, 2048), ("ring", "side by side"),
         _GLUON),
    Form("gluon-reduction", softmax, _rows(1024, 8000), ("warps",), _GLUON),
)
# fmt: on
