"""The forms that our kernels take, each with a program that brings it out. A new form is one row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from benchmarks.cases import matmuls, reductions


@dataclass(frozen=True)
class Form:
    name: str
    function: Callable
    inputs: Callable[[], tuple]
    """Draws the arguments, on torch's default device."""
    shown_by: Callable[..., bool]
    """Whether one of the kernels in `explain`'s report has this form."""
    options: Mapping[str, object] = field(default_factory=dict)
    """For our backend, beside `claim="all"`."""
    targets: tuple[str, ...] = ()
    """The only GPUs that have this form, if some do not."""
    tf32: bool = False
    """Torch's setting for float32 products allows TF32."""

    @property
    def all_options(self):
        return {"claim": "all", **self.options}


_F16, _BF16, _F32, _INT8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
_HOPPER = ("h100", "h200")
_WITH_TMA = (*_HOPPER, "b200")
_GLUON = {"gluon": True}


def _random(*shapes, dtype=_F16):
    """Every matrix but the first is scaled like a weight of `nn.Linear`."""

    def draw(position, shape):
        if dtype == _INT8:
            return torch.randint(-128, 128, shape, dtype=dtype)
        is_weight = position > 0 and len(shape) > 1
        return torch.randn(shape, dtype=dtype) * (shape[-1] ** -0.5 if is_weight else 1)

    return lambda: tuple(draw(position, shape) for position, shape in enumerate(shapes))


def _linear(m, n, k, dtype=_F16):
    """An input, a weight and a bias."""
    return _random((m, k), (n, k), (n,), dtype=dtype)


def _rows(rows, length):
    return _random((rows, length), dtype=_BF16)


def _matmul(*words):
    """A matmul with these words in its name."""
    return lambda kernel: kernel.kind == "matmul" and set(words) <= set(kernel.name.split("_"))


def _instruction(text):
    return lambda kernel: text in kernel.assembly


def _with_tma(*words):
    return lambda kernel: _matmul(*words)(kernel) and "cp.async.bulk.tensor" in kernel.assembly


def _gluon(kind):
    return lambda kernel: (kernel.kind, kernel.language) == (kind, "gluon")


def _reduction(has_schedule):
    return lambda kernel: kernel.kind == "reduction" and has_schedule(kernel.schedule)


def _computed_operand(x, weight):
    return F.linear(x.tanh(), weight).relu()


def _norm_then_linear(x, gain, weight):
    return F.linear(F.rms_norm(x, gain.shape, gain, 1e-5), weight)


def _linear_norm_linear(x, first, gain, second):
    hidden = x + F.linear(x, first)
    return hidden, _norm_then_linear(hidden, gain, second)


def _layer_norm_then_linear(x, gain, weight):
    return F.linear(F.layer_norm(x, gain.shape, gain), weight)


def _siblings(x, query, key, value):
    return F.linear(x, query), F.linear(x, key), F.linear(x, value)


def _rotary(x, weight, cos, sin):
    first, second = F.linear(x, weight).unflatten(1, (-1, 64)).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _cache_write(x, weight, cache, positions):
    cache[positions] = F.linear(x, weight)
    return cache


def _cache_inputs():
    return *_random((16, 576), (192, 576), (512, 192))(), torch.randperm(512)[:16]


def _norm_inputs(m, n, k, dtype=_F16):
    return _random((m, k), (k,), (n, k), dtype=dtype)


def _producer_inputs(dtype, rows=1024, width=576):
    return _random((rows, width), (width, width), (width,), (1536, width), dtype=dtype)


def _query_and_key(x, query, key, cos, sin):
    return _rotary(x, query, cos, sin), _rotary(x, key, cos, sin)


def _attention_inputs(rows, width):
    return _random((rows, width), (2048, width), (512, width), (rows, 1, 32), (rows, 1, 32))


def _chain(x, weight):
    """Each launch starts while the one before runs, and later outputs reuse the memory of earlier ones."""
    for _ in range(6):
        x = F.linear(x, weight).tanh()
    return x


def _projection_and_norm(x, weight, gain):
    return F.rms_norm(F.linear(x, weight), gain.shape, gain, 1e-5)


# fmt: off
FORMS = (
    # Matmuls, by how they multiply.
    Form("wgmma", matmuls.bias_gelu, _linear(2000, 2040, 1002), _instruction("wgmma"), targets=_HOPPER),
    Form("mma-sync", matmuls.bias_relu, _linear(16, 64, 128), _instruction("mma.sync")),
    Form("float32", matmuls.bias_relu, _linear(500, 512, 256, _F32),
         lambda kernel: kernel.kind == "matmul" and "mma" not in kernel.assembly.replace("fma", "")),
    Form("tf32", matmuls.bias_relu, _linear(1024, 1024, 512, _F32), _instruction(".tf32"), tf32=True),
    Form("int8", lambda a, b: torch._int_mm(a, b.t()) + 1, _random((1024, 512), (768, 512), dtype=_INT8),
         _instruction(".s8.s8")),
    # By how their operands arrive.
    Form("tma", matmuls.bias_gelu, _linear(4000, 4088, 1000), _with_tma(), targets=_WITH_TMA),
    Form("tma-gated", matmuls.gated, _random((4000, 1024), (2048, 1024), (2048, 1024)), _with_tma("gated"),
         targets=_WITH_TMA),
    Form("tma-siblings-rotary", _query_and_key, _attention_inputs(4000, 2048), _with_tma("x2", "rotary"),
         targets=_WITH_TMA),
    Form("tma-residual-and-sums", _linear_norm_linear, _producer_inputs(_BF16, 4096, 1024),
         _with_tma("residual", "sum"), targets=_WITH_TMA),
    Form("dependent-chain", _chain, _random((2, 4096), (4096, 4096)), _instruction("prefetch.global.L2"),
         targets=_WITH_TMA),
    Form("split-then-rotary", _query_and_key, _attention_inputs(2, 4096),
         lambda kernel: kernel.name.startswith("reduction_merge_add_mul")),
    Form("split-then-norm", _projection_and_norm, _random((2, 14336), (2048, 14336), (2048,)),
         lambda kernel: kernel.kind == "reduction" and "norm" in kernel.name and "float32[" in kernel.source),
    Form("computed-operand", _computed_operand, _random((1024, 768), (768, 768)), _matmul("tanh")),
    Form("int8-weights", matmuls.int8_weights, matmuls.matmul(matmuls.int8_weights, 16, 4096, 4096).inputs,
         lambda kernel: kernel.kind == "matmul" and "int8[" in kernel.source),
    Form("padded-operand", matmuls.bias_relu, _linear(2047, 3073, 4095),
         lambda kernel: kernel.kind == "copy"),
    Form("split-k", matmuls.bias_relu, _linear(64, 128, 32768), _matmul("split")),
    Form("batched", lambda a, b: (a @ b.mT).relu(), _random((12, 500, 64), (12, 512, 64)),
         lambda kernel: kernel.kind == "matmul" and "b < 12" in kernel.source),
    # By what is fused with them.
    Form("folded-norm-in-a-pass", _norm_then_linear, _norm_inputs(128, 256, 256), _matmul("norm")),
    Form("folded-norm-in-the-loop", _norm_then_linear, _norm_inputs(1024, 1536, 576, _BF16),
         _matmul("norm")),
    Form("folded-layer-norm", _layer_norm_then_linear, _norm_inputs(16, 256, 256), _matmul("norm")),
    Form("producers-sums-float16", _linear_norm_linear, _producer_inputs(_F16), _matmul("residual", "sum")),
    Form("producers-sums-bfloat16", _linear_norm_linear, _producer_inputs(_BF16), _matmul("residual", "sum")),
    Form("gated", matmuls.gated, _random((1024, 576), (1536, 576), (1536, 576)), _matmul("gated")),
    Form("siblings", _siblings, _random((512, 576), (576, 576), (192, 576), (192, 576)), _matmul("x3")),
    Form("rotary", _rotary, _random((512, 576), (576, 576), (512, 1, 32), (512, 1, 32)), _matmul("rotary")),
    Form("cache-write", _cache_write, _cache_inputs, _matmul("scatter")),
    # Reductions.
    Form("row-in-a-warp", reductions.softmax, _rows(8, 256),
         _reduction(lambda schedule: schedule.warps_per_row == 1)),
    Form("row-across-warps", reductions.softmax, _rows(1024, 8000),
         _reduction(lambda schedule: schedule.warps_per_row > 1 and not schedule.streamed)),
    Form("streamed-softmax", reductions.softmax, _rows(512, 100_003),
         _reduction(lambda schedule: schedule.streamed)),
    Form("streamed-variance", lambda x: F.layer_norm(x, x.shape[1:]), _rows(512, 100_000),
         _reduction(lambda schedule: schedule.streamed)),
    Form("odd-rows", reductions.softmax, _rows(1024, 4099), _reduction(lambda schedule: schedule.peeled)),
    Form("split-row", reductions.softmax, _rows(4, 2**21), _reduction(lambda schedule: schedule.splits > 1)),
    Form("leading-axis", lambda x: x.sum(0), _rows(512, 16384),
         _reduction(lambda schedule: schedule.rows_per_block >= 16)),
    Form("column-sums", reductions.layer_norm_backward,
         reductions.reduction(reductions.layer_norm_backward, 8192, 1024).inputs,
         lambda kernel: kernel.kind == "reduction" and "out2" in kernel.source),
    # Synchronised by hand.
    Form("gluon-matmul", matmuls.bias_gelu, _linear(4000, 2040, 1000), _gluon("matmul"), _GLUON, _HOPPER),
    Form("gluon-reduction", reductions.softmax, _rows(1024, 8000), _gluon("reduction"), _GLUON),
)
# fmt: on

REHEARSED = tuple(form for form in FORMS if form.name in ("mma-sync", "row-in-a-warp"))
"""Those that are small enough for the simulator."""
