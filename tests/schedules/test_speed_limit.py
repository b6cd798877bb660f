import itertools
from dataclasses import replace

import pytest

from schedules import Matmul, Tile, persistent, predict_us
from schedules.fitting import candidates
from schedules.planning import plan_ours
from schedules.target import target_named, targets

H100 = target_named("h100")
TILE = Tile(128, 256, 64, 3, 8)


def linear(m, n=4096, k=4096):
    return Matmul(m, n, k, b_strides=(1, k))


def limited_to(share):
    return replace(H100, rates=replace(H100.rates, pointers_speed_share=share))


@pytest.mark.parametrize("name", targets())
def test_no_plan_with_many_rows_passes_nine_tenths_of_the_library(name):
    target = target_named(name)
    for m, n, k in itertools.product((512, 4096), (128, 4096), (64, 4096, 65536)):
        plan = plan_ours(linear(m, n, k), target, may_split=True)
        assert predict_us(linear(m, n, k), None, target) / plan.predicted_us <= 0.9, (m, n, k)


@pytest.mark.parametrize("side", [512, 4096, 16384])
def test_a_ring_may_draw_level_with_the_library_but_not_pass_it(side):
    problem = linear(side, side, side)
    tile = persistent.candidates(problem, H100, "ring")[0].tile
    ring_us = predict_us(problem, tile, H100, main_loop="ring")
    assert predict_us(problem, None, H100) <= ring_us <= predict_us(problem, tile, H100)


def test_each_main_loop_has_a_limit_of_its_own():
    problem, target = linear(4096), limited_to(0.5)
    assert predict_us(problem, None, target) / predict_us(problem, TILE, target) == pytest.approx(
        0.5, abs=0.01
    )
    assert predict_us(problem, TILE, target, main_loop="ring") == predict_us(
        problem, TILE, H100, main_loop="ring"
    )


def test_tiles_at_the_limit_keep_their_order():
    problem = linear(4096)
    free, held = ([each.tile for each in candidates(problem, limited_to(share))] for share in (10, 0.2))
    assert held == free
    distinct = [{predict_us(problem, tile, limited_to(share)) for tile in free} for share in (10, 0.2)]
    assert len(distinct[0]) == len(distinct[1])


def test_there_is_no_cliff_below_512_rows():
    below, at = (predict_us(linear(m, 512, 512), TILE, limited_to(0.1)) for m in (511, 512))
    assert below == pytest.approx(at, rel=0.03)


def test_an_unaligned_product_is_held_to_the_aligned_one_so_its_gain_survives():
    odd = linear(4096, 4097)
    ours_us = plan_ours(odd, H100).predicted_us
    assert predict_us(linear(4096), None, H100) / 0.9 <= ours_us < predict_us(odd, None, H100) / 1.5


def test_an_unknown_main_loop_is_refused():
    with pytest.raises(ValueError, match="the main loops are pointers, gemv, tma, ring"):
        predict_us(linear(8), TILE, H100, main_loop="tmem")
