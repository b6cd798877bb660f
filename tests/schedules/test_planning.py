"""Properties of the planner, over seeded random problems."""

import random
from dataclasses import replace

import pytest

from schedules import Matmul, fitting, footprint, planning
from schedules.margins import FUSED
from schedules.matmul import Prologue
from schedules.planning import plan_ours
from schedules.target import target_named, targets


def problems(seed, count=40):
    rng = random.Random(seed)
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(0, 14)) for _ in "mnk")
        dtype, accumulators = rng.choice(["float16", "bfloat16", "float32", "int8"]), rng.choice([1, 1, 2])
        yield Matmul(
            m,
            n * accumulators,
            k,
            dtype,
            dtype,
            rng.choice([None, (1, m)]),
            rng.choice([None, (1, k)]),
            prologue=rng.choice([Prologue(), Prologue((3, 0), 1), Prologue((2, 0), passes=(2 * k,))]),
            accumulators=accumulators,
            group_n=rng.choice([1, 2, 64]),
        )


@pytest.mark.parametrize("name", targets())
def test_every_schedule_fits_and_keeps_its_groups_whole(name):
    target = target_named(name)
    for problem in problems(0):
        for schedule in fitting.candidates(problem, target):
            tile, slices = schedule.tile, schedule.epilogue_slices
            assert footprint.shared_bytes(problem, tile, target, slices) <= target.chip.shared_bytes_per_block
            assert tile.block_n // slices >= problem.narrowest_n


def test_the_same_inputs_give_the_same_plan():
    def plans():
        for cached in (planning.plan_ours, fitting.candidates):
            cached.cache_clear()
        return [plan_ours(problem, target_named("h100"), True, True) for problem in problems(1)]

    assert plans() == plans()


def test_a_long_k_is_split_only_when_the_output_is_small():
    h100 = target_named("h100")
    assert plan_ours(Matmul(256, 256, 65536), h100, may_split=True).splits >= 8
    assert plan_ours(Matmul(4096, 4096, 65536), h100, may_split=True).splits == 1


def test_an_unfitted_target_needs_a_wider_margin():
    fitted = target_named("h100")
    unfitted = replace(fitted, fitted=False)
    assert FUSED["compute"].allowed_us(100, fitted) >= 85
    assert FUSED["compute"].allowed_us(100, unfitted) < 85
    assert FUSED["compute"].allowed_us(100, unfitted) >= 75


def test_the_margin_follows_how_far_the_library_has_beaten_its_prediction():
    h100 = target_named("h100")
    steady, erratic = (replace(h100, rates=replace(h100.rates, library_lead_share=x)) for x in (0.02, 0.2))
    assert FUSED["compute"].allowed_us(100, steady) >= 85
    assert FUSED["compute"].allowed_us(100, erratic) < 85
    assert FUSED["memory"].allowed_us(100, erratic) >= 85
