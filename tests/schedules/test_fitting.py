import itertools
import random
from dataclasses import replace

import pytest

from schedules import Matmul, Tile, footprint, predict_us
from schedules.fitting import candidates, deduce, fit, leaves_bandwidth, shrink
from schedules.matmul import Epilogue, MatmulSchedule, NothingFits
from schedules.target import UnsupportedChip, target_for, target_named, targets

H100 = target_named("h100")


def linear(m, n, k, dtype="float16", **fields):
    return Matmul(m, n, k, dtype, dtype, (k, 1), (1, k), **fields)


def random_problems(count):
    rng = random.Random(0)
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(0, 15)) for _ in range(3))
        dtype = rng.choice(["float16", "bfloat16", "float32", "int8"])
        epilogue = Epilogue(
            rng.choice([0, 2, 24]), rng.choice([1, 2, 16]), rng.choice([2, 8]), rng.choice([1, 8])
        )
        strides = rng.choice([(k, 1), (1, m)]), rng.choice([(n, 1), (1, k)])
        b_dtype = rng.choice([dtype, dtype, "int8", "float32"]) if dtype == "float16" else dtype
        yield Matmul(m, n, k, dtype, b_dtype, *strides, rng.choice([1, 7]), rng.random() < 0.5, epilogue)


@pytest.mark.parametrize("name", targets())
def test_every_candidate_fits_its_target(name):
    target = target_named(name)
    for problem, schedule in ((p, each) for p in random_problems(200) for each in candidates(p, target)):
        tile, slices = schedule.tile, schedule.epilogue_slices
        assert footprint.shared_bytes(problem, tile, target, slices) <= target.chip.shared_bytes_per_block
        limit = target.chip.registers_per_thread(tile.warps)
        assert footprint.loop_registers(problem, tile, target) <= limit
        assert footprint.epilogue_registers(problem, tile, target, slices) <= limit


def test_candidates_are_distinct_ranked_and_repeatable():
    for problem in random_problems(100):
        found = candidates(problem, H100)
        times = [predict_us(problem, schedule.tile, H100) for schedule in found]
        idle = [leaves_bandwidth(problem, schedule.tile, H100) for schedule in found]
        for flag in (False, True):  # Tiles that leave the chip idle are ranked with a handicap.
            alike = [us for us, is_idle in zip(times, idle, strict=True) if is_idle == flag]
            assert alike == sorted(alike)
        assert all(earlier <= 1.1 * later for earlier, later in itertools.combinations(times, 2))
        assert times[-1] < float("inf")
        assert len({schedule.tile for schedule in found}) == len(found) <= 48
        assert found == candidates.__wrapped__(problem, H100)
        assert deduce(problem, H100) == found[0]


@pytest.mark.parametrize("shape", [(2048, 2048, 2048), (16, 4096, 4096)])
def test_candidates_differ_in_more_than_their_shape(shape):
    tiles = [schedule.tile for schedule in candidates(linear(*shape), H100)]
    for field in ("block_n", "block_k", "stages", "warps"):
        assert len({getattr(tile, field) for tile in tiles}) > 1, field


def test_a_large_problem_gets_the_largest_tile_and_an_order_for_l2():
    schedule = deduce(linear(8192, 8192, 8192), H100)
    assert (schedule.instruction, schedule.tile.block_m, schedule.tile.block_n) == ("wgmma", 128, 256)
    assert schedule.tile.stages >= 3
    assert schedule.group_m > 1


@pytest.mark.parametrize("shape", [(512, 512, 512), (128, 576, 576), (1000, 1000, 1000), (16, 4096, 4096)])
def test_a_small_problem_is_spread_over_the_chip(shape):
    problem = linear(*shape)
    assert deduce(problem, H100).tile.blocks(problem) >= 64


def test_float32_uses_tensor_cores_only_with_tf32():
    assert deduce(linear(2048, 2048, 2048, "float32"), H100).instruction == "fma"
    assert deduce(linear(2048, 2048, 2048, "float32", tf32=True), H100).instruction == "wgmma"


def test_the_estimate_counts_every_stage_and_the_scratch():
    tile = Tile(128, 128, 64, 3, 8)
    assert footprint.shared_bytes(linear(4096, 4096, 4096), tile, H100) == 96 << 10
    assert footprint.shared_bytes(linear(4096, 4096, 4096), tile, target_named("a100")) == 64 << 10
    wide_output = linear(4096, 4096, 4096, epilogue=Epilogue(write_bytes=4, widest_bytes=4))
    assert footprint.shared_bytes(wide_output, replace(tile, block_k=16), H100) == 64 << 10


@pytest.mark.parametrize("resource", ["shared memory", "registers"])
def test_shrinking_ends_and_keeps_the_tile_near_square(resource):
    problem = linear(4096, 4096, 4096)
    schedule, steps = deduce(problem, H100), 0
    while smaller := shrink(problem, schedule, H100, resource):
        schedule, steps = smaller, steps + 1
        assert 0.5 <= schedule.tile.block_m / schedule.tile.block_n <= 2
        assert steps < 40
    assert (schedule.tile.block_m, schedule.tile.block_n, schedule.tile.block_k) == (16, 16, 16)


def test_a_tile_that_would_spill_is_ruled_out():
    problem = linear(4096, 4096, 4096)
    fitted = fit(problem, MatmulSchedule(Tile(128, 256, 64, 3, 4), "wgmma"), H100)
    assert fitted.tile.warps == 8


def test_when_nothing_fits_it_says_why():
    tiny = target_for(replace(H100.chip, shared_bytes_per_block=512))
    with pytest.raises(NothingFits, match=r"16x16x16.*needs 1024 bytes of shared memory.*allows 512"):
        deduce(linear(256, 256, 256), tiny)


@pytest.mark.parametrize(
    ("name", "arch", "lender"),
    [("NVIDIA H200 NVL", "90", "h200"), ("NVIDIA H100 PCIe", "90", "h100"), ("NVIDIA A10", "86", "rtx4090")],
)
def test_a_device_keeps_its_limits_and_borrows_the_nearest_rates(name, arch, lender):
    chip = replace(H100.chip, name=name, arch=arch, multiprocessors=66)
    target, known = target_for(chip), target_named(lender)
    assert (target.chip, target.rates) == (chip, known.rates)
    share = 66 / known.chip.multiprocessors
    assert target.instructions[0].tflops == pytest.approx(known.instructions[0].tflops * share)


def test_an_old_device_is_refused():
    with pytest.raises(UnsupportedChip, match="sm_75"):
        target_for(replace(H100.chip, arch="75"))


def test_the_public_types_are_frozen_and_hashable():
    problem, tile = Matmul(64, 64, 64, a_strides=[64, 1], b_strides=(1, 64)), Tile(64, 64, 32, 3, 4)
    assert len({problem, linear(64, 64, 64), tile, replace(tile)}) == 2
    with pytest.raises(AttributeError):
        tile.warps = 8
    assert 0 < predict_us(problem, tile, "h100") < predict_us(linear(4096, 4096, 4096), None, "h100")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matmul(0, 1, 1), "Matmul.m must be a positive integer"),
        (lambda: Matmul(1, 1, 1, "half"), "unknown dtype 'half'"),
        (lambda: Tile(64, 64, 64, 0, 4), "Tile.stages"),
        (lambda: predict_us(Matmul(1, 1, 1), None, "H100"), "unknown target 'H100'; the targets are a100"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
