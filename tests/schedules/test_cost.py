import itertools
import math
import random
from dataclasses import replace

import pytest

from schedules import Matmul, Tile, predict_us
from schedules.cost import estimate
from schedules.fitting import deduce
from schedules.matmul import Epilogue, instructions_for
from schedules.target import target_for, target_named, targets
from schedules.times import dram_us, streaming_us

H100 = target_named("h100")
TILE = Tile(128, 128, 64, 3, 4)
EITHER = pytest.mark.parametrize("tile", [TILE, None], ids=["ours", "library"])
FITTED = pytest.mark.parametrize("name", ["h100", "a100"])


def linear(m, n, k, a_dtype="float16", b_dtype=None, **fields):
    return Matmul(m, n, k, a_dtype, b_dtype or a_dtype, (k, 1), (1, k), **fields)


def best_us(problem, target=H100):
    return predict_us(problem, deduce(problem, target).tile, target)


def random_launches(count):
    rng = random.Random(0)
    pairs = [("float16",) * 2, ("float32",) * 2, ("int8",) * 2, ("bfloat16", "uint8"), ("float32", "float16")]
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(0, 17)) for _ in range(3))
        strides = rng.choice([(k, 1), (1, m), (2 * k, 2), (0, 1)]), rng.choice([(n, 1), (1, k)])
        problem = Matmul(m, n, k, *rng.choice(pairs), *strides, rng.choice([1, 12]), rng.random() < 0.5)
        sides = (rng.choice([16, 32, 64, 128, 256]) for _ in range(3))
        yield problem, rng.choice([None, Tile(*sides, rng.randint(1, 5), rng.choice([1, 2, 4, 8]))])


@pytest.mark.parametrize("name", targets())
def test_nothing_beats_the_tensor_cores_or_the_memory(name):
    target = target_named(name)
    for problem, tile in random_launches(400):
        us = predict_us(problem, tile, target) - target.rates.launch_us
        peak_tflops = instructions_for(problem, target)[0].tflops
        assert us >= 2 * problem.product_elements * problem.k / peak_tflops / 1e6, (problem, tile)
        assert us >= dram_us(sum(problem.operand_bytes), target), (problem, tile)


@FITTED
@EITHER
@pytest.mark.parametrize("axis", ["m", "n", "k", "batch"])
def test_more_work_takes_longer(name, tile, axis):
    # On an almost empty chip, a further block is free, and even brings operands into L2 for the others.
    for side in (1024, 4096, 16384):
        sizes = dict.fromkeys("mnk", side)
        times = [predict_us(linear(**sizes | {axis: 512 * 2**power}), tile, name) for power in range(8)]
        assert times == sorted(times)


@EITHER
def test_narrower_loads_take_longer(tile):
    aligned, narrow, scalar = (predict_us(linear(4096, 4096, k), tile, H100) for k in (1024, 1022, 1023))
    assert 1.2 * aligned < narrow < scalar / 1.2


def test_one_block_past_a_full_wave_costs_most_of_another():
    tile, wave = Tile(128, 256, 64, 4, 8), H100.chip.multiprocessors
    short, full, over = (predict_us(linear(128, 256, 4096, batch=wave + n), tile, H100) for n in (-1, 0, 1))
    assert over - full > 20 * (full - short) > 0


def test_stages_hide_latency_until_the_loads_are_the_limit():
    times = [predict_us(linear(16, 512, 8192), Tile(16, 32, 64, stages, 4), H100) for stages in range(2, 7)]
    gains = [before - after for before, after in itertools.pairwise(times)]
    assert gains == sorted(gains, reverse=True)
    assert gains[-1] > 0


def test_spilling_is_slow():
    problem, tile = linear(4096, 4096, 4096), Tile(128, 256, 64, 3, 8)
    assert predict_us(problem, replace(tile, warps=4), H100) > 1.5 * predict_us(problem, tile, H100)


@pytest.mark.parametrize("tile", [Tile(256, 256, 128, 5, 8), Tile(8, 8, 16, 2, 1), Tile(64, 64, 32, 3, 64)])
def test_a_tile_that_cannot_run_takes_for_ever(tile):
    assert predict_us(linear(4096, 4096, 4096), tile, H100) == math.inf


def test_an_epilogue_costs_less_than_a_kernel_of_its_own():
    problem = linear(8192, 3072, 768)
    extra_us = best_us(replace(problem, epilogue=Epilogue(read_bytes=2))) - best_us(problem)
    assert 0 < extra_us < streaming_us(6 * problem.product_elements, H100)


def test_converting_weights_in_the_kernel_pays_for_decoding_only():
    decode, prefill = (linear(m, 14336, 4096, "float16", "int8") for m in (4, 4096))
    assert best_us(decode) < best_us(linear(4, 14336, 4096)) < predict_us(decode, None, H100) / 2
    assert best_us(prefill) > predict_us(prefill, None, H100)


@pytest.mark.parametrize("dtypes", [("float16", "float32"), ("float32", "float16"), ("int8", "bfloat16")])
def test_a_mixed_product_runs_in_the_16_bit_type(dtypes):
    problem = linear(2048, 2048, 2048, *dtypes)
    assert (deduce(problem, H100).instruction, problem.product_item_bytes) == ("wgmma", 2)


def test_splitting_a_long_k_fills_the_chip():
    assert best_us(linear(256, 256, 2048, batch=32)) < best_us(linear(256, 256, 65536)) / 2


@FITTED
@pytest.mark.parametrize("side", [4096, 8192])
def test_the_library_is_level_or_ahead_on_a_large_aligned_product(name, side):
    problem = linear(side, side, side)
    assert 0.98 < best_us(problem, target_named(name)) / predict_us(problem, None, name) < 1.2


@pytest.mark.parametrize(
    ("shape", "bound"), [((64, 64, 64), "launch"), ((8, 8192, 8192), "memory"), ((4096,) * 3, "compute")]
)
def test_the_bound_is_named(shape, bound):
    problem = linear(*shape)
    assert estimate(problem, deduce(problem, H100).tile, H100).bound == bound
    assert estimate(problem, None, H100).bound == bound


@EITHER
def test_a_prediction_holds_the_launch_but_not_the_timer(tile):
    problem, rates = linear(512, 512, 512), H100.rates
    slower = replace(rates, launch_us=rates.launch_us + 1, timer_us=100, flush_share=1)
    added_us = predict_us(problem, tile, replace(H100, rates=slower)) - predict_us(problem, tile, H100)
    assert added_us == pytest.approx(1)


def test_only_timed_models_count_as_fitted():
    assert {name for name, target in targets().items() if target.fitted} == {"a100", "b200", "h100", "h200"}
    devices = {"NVIDIA H100 80GB HBM3": "90", "NVIDIA H20": "90", "NVIDIA RTX A1000": "80"}
    chips = (replace(H100.chip, name=name, arch=arch) for name, arch in devices.items())
    assert [target_for(chip).fitted for chip in chips] == [True, False, False]


def test_a_target_borrows_only_what_it_does_not_state():
    h200 = target_named("h200").rates
    assert (h200.dram_gb_per_s, h200.warp_step_ns) == (4800, H100.rates.warp_step_ns)


def test_waiting_for_each_step_slows_wgmma_and_no_other_instruction():
    def slowdown(problem, tile, target):
        return predict_us(replace(problem, awaited=True), tile, target) / predict_us(problem, tile, target)

    square, large = linear(4096, 4096, 4096), Tile(128, 256, 64, 3, 8)
    assert 1.1 < slowdown(square, large, "h100") < 1.5
    assert slowdown(square, large, "a100") == 1
    assert slowdown(square, None, "h100") == 1
    assert slowdown(square, Tile(32, 64, 64, 3, 4), "h100") == 1  # mma.sync
