"""The speeds to reach on an H100. Every score is a ratio, and higher is better for us."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.cases.serving import RECORDED_US
from benchmarks.records import CUDA_GRAPH, MODES, NO_GRAPH


def speedup(record, mode, over="inductor"):
    return record["contenders"][over][mode]["us"] / record["contenders"]["ours"][mode]["us"]


def bandwidth_share(record, mode):
    """Counts each input and each output once, however often the kernels read it."""
    return record["moved_bytes"] / record["contenders"]["ours"][mode]["us"] / 1e3 / record["copy_gb_per_s"]


def _over_sglang(record, mode):
    return RECORDED_US[record["case"]] / record["contenders"]["ours"][mode]["us"]


def _within(us):
    return lambda record, mode: us / record["contenders"]["ours"][mode]["us"]


def _inductors_over_ours(key):
    return lambda record, mode: record["contenders"]["inductor"][key] / record["contenders"]["ours"][key]


def _tagged(tag):
    return lambda record: tag in record["tags"]


def _has_default_options(record):
    return not any(
        tag in ("launches", "barriers", "ablation") or tag.startswith(("gluon", "tma", "chunked", "split"))
        for tag in record["tags"]
    )


def _was_autotuned(record):
    return _has_default_options(record) and "max-autotune" in record["contenders"]


def _compile_speedup(record, mode):
    return (
        record["contenders"]["max-autotune"]["compile_seconds"]
        / record["contenders"]["ours"]["compile_seconds"]
    )


def _makes_no_padded_copy(record):
    return "copy" not in record["contenders"]["ours"].get("our_launches", ())


@dataclass(frozen=True)
class Target:
    name: str
    covers: Callable[[dict], bool]
    score: Callable[[dict, str], float]
    goal: float
    in_every_case: bool = False
    """Whether the worst case must reach the goal, or only the geometric mean."""
    modes: tuple[str, ...] = MODES
    rival: str = "inductor"
    """The contender without which a case cannot be scored."""


_over_max_autotune = functools.partial(speedup, over="max-autotune")

_MODEL_GOALS = {
    "toy-prefill-short": 2.6,
    "135m-prefill-short": 1.8,
    "135m-prefill-long": 1.4,
    "1b-prefill-short": 1.2,
    "1b-prefill-long": 1.12,
    "8b-prefill-short": 1.05,
    "8b-prefill-long": 1.05,
    "135m-decoding": 1.6,
    "1b-decoding": 1.2,
    "training": 1.0,
    "1b-lora": 1.15,
}

TARGETS = (
    Target("unaligned matmuls, over Inductor", _tagged("unaligned"), speedup, 1.42),
    Target("aligned matmuls, over Inductor", _tagged("aligned"), speedup, 1.0, in_every_case=True),
    Target(
        "host time per launch, Inductor's / ours",
        _tagged("launches"),
        _inductors_over_ours("host_us_per_launch"),
        1.0,
        in_every_case=True,
        modes=(NO_GRAPH,),
    ),
    Target(
        "peak memory, Inductor's / ours",
        _makes_no_padded_copy,
        _inductors_over_ours("peak_bytes"),
        1.0,
        in_every_case=True,
        modes=(NO_GRAPH,),
    ),
    Target(
        "rows on chip, share of copy bandwidth", _tagged("on-chip"), bandwidth_share, 0.9, in_every_case=True
    ),
    Target("all reductions, over Inductor", _tagged("reduction"), speedup, 0.97, in_every_case=True),
    Target("a few long rows, over Inductor", _tagged("long-rows"), speedup, 1.3),
    Target("TMA with bias + GELU, over Inductor", _tagged("tma-fused"), speedup, 1.05),
    Target("TMA, gated, over Inductor", _tagged("tma-gated"), speedup, 1.08),
    Target("Gluon, plain, over cuBLAS", _tagged("gluon-plain"), speedup, 0.97, in_every_case=True),
    Target("Gluon with bias + GELU, over Inductor", _tagged("gluon-fused"), speedup, 1.15),
    Target(
        "skinny matmuls, share of copy bandwidth",
        _tagged("skinny"),
        bandwidth_share,
        0.85,
        in_every_case=True,
    ),
    Target(
        "decoding's attention, share of copy bandwidth", _tagged("decoding-attention"), bandwidth_share, 0.8
    ),
    Target("paged attention, 102 us over ours", _tagged("paged"), _within(102), 1.0, modes=(CUDA_GRAPH,)),
    Target("latent attention, over Inductor", _tagged("latent"), speedup, 3.0),
    Target("ModernBERT, half padding, over Inductor", _tagged("padded-encoder"), speedup, 1.3),
    Target("scoring, over Inductor", _tagged("scoring"), speedup, 1.2),
    Target("a head and its loss, over Inductor", _tagged("head"), speedup, 1.05),
    Target("chunk_loss, trained head, over Inductor", _tagged("chunked-head-trained"), speedup, 0.8),
    Target("chunk_loss, frozen head, over Inductor", _tagged("chunked-head-frozen"), speedup, 0.7),
    Target("FP8 weights, share of copy bandwidth", _tagged("fp8-weights"), bandwidth_share, 0.8),
    Target("4-bit weights, share of copy bandwidth", _tagged("four-bit"), bandwidth_share, 0.7),
    Target("FP8 products, over Inductor", _tagged("fp8-product"), speedup, 1.05),
    Target(
        "experts, up to 64 tokens, over SGLang",
        _tagged("experts-few"),
        _over_sglang,
        1.1,
        modes=(CUDA_GRAPH,),
    ),
    Target(
        "experts, more tokens, over SGLang", _tagged("experts-many"), _over_sglang, 1.0, modes=(CUDA_GRAPH,)
    ),
    Target("split_float32, over cuBLAS", _tagged("split-float32"), speedup, 1.6),
    Target("policies and cells, over Inductor", _tagged("small"), speedup, 2.0, modes=(CUDA_GRAPH,)),
    *(
        Target(
            f"LLaMA {size}-decoding, {us} us over ours",
            _tagged(f"{size}-decoding"),
            _within(us),
            1.0,
            modes=(CUDA_GRAPH,),
        )
        for size, us in (("1b", 980), ("8b", 5900))
    ),
    Target(
        "decoding, over the tuned Inductor",
        lambda record: {"1b-decoding", "8b-decoding"} & {*record["tags"]} and "tuned" in record["contenders"],
        functools.partial(speedup, over="tuned"),
        1.15,
        modes=(CUDA_GRAPH,),
        rival="tuned",
    ),
    Target("default options, over Inductor", _has_default_options, speedup, 0.97, in_every_case=True),
    Target(
        "default options, over max-autotune", _was_autotuned, _over_max_autotune, 1.0, rival="max-autotune"
    ),
    Target(
        "compile time, max-autotune's / ours",
        _was_autotuned,
        _compile_speedup,
        5.0,
        modes=(NO_GRAPH,),
        rival="max-autotune",
    ),
    *(
        Target(f"LLaMA {tag}, over Inductor", _tagged(tag), speedup, goal, modes=(CUDA_GRAPH,))
        for tag, goal in _MODEL_GOALS.items()
    ),
)
