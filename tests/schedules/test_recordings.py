"""The shipped constants, and the plans that follow from them, beside recorded timings of cuBLAS."""

import statistics
from dataclasses import replace

import pytest

from benchmarks.fitting.timings import read
from schedules import predict_us
from schedules.fitting import deduce
from schedules.margins import FUSED
from schedules.matmul import Epilogue
from schedules.planning import Unfused, plan_library, plan_ours
from schedules.target import target_named
from schedules.times import streaming_us
from tests.support.recordings import LARGE_WEIGHTS, RECORDED_TARGETS, SAMPLE

RECORDED = read([SAMPLE])
H100 = target_named("h100")


def ratios(name, large):
    recorded = read([LARGE_WEIGHTS]) if large else RECORDED
    timings = [each for each in recorded[name] if each.has_large_weight == large]
    return [predict_us(each.problem, None, name) / each.us for each in timings]


@pytest.mark.parametrize("name", RECORDED_TARGETS)
def test_the_library_is_predicted_for_large_weights(name):
    errors = [abs(ratio - 1) for ratio in ratios(name, large=True)]
    assert statistics.median(errors) <= 0.06
    assert statistics.quantiles(errors, n=10)[-1] <= 0.17
    assert statistics.geometric_mean(ratios(name, large=True)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", RECORDED_TARGETS)
def test_small_weights_are_roughly_right_though_they_may_have_stayed_in_l2(name):
    assert statistics.median(abs(ratio - 1) for ratio in ratios(name, large=False)) <= 0.15


@pytest.mark.parametrize("moved_bytes", [0, 1e6, 1e9])
def test_a_pointwise_kernel_is_no_slower_than_is_usual_on_an_h100(moved_bytes):
    assert 0.98 <= streaming_us(moved_bytes, H100) / (2 + moved_bytes / 2.9e6) <= 1


@pytest.mark.parametrize("name", RECORDED_TARGETS)
def test_no_tile_is_credited_with_more_than_the_librarys_speed(name):
    target = target_named(name)
    for problem in (each.problem for each in RECORDED[name]):
        speed = predict_us(problem, None, name) / predict_us(problem, deduce(problem, target).tile, name)
        assert speed <= (0.9 if problem.m >= 512 else 1), problem


@pytest.mark.parametrize("products", [1, 2], ids=["activation", "gated"])
def test_no_plan_that_is_taken_loses_to_the_recorded_library(products):
    taken = 0
    for timing in RECORDED["h100"]:
        bare = timing.problem
        epilogue = Epilogue(write_bytes=2 / products)
        fused = replace(bare, n=bare.n * products, accumulators=products, epilogue=epilogue)
        pointwise = Unfused(1, (products + 1) * 2 * bare.product_elements)
        inductors_us = products * plan_library(bare, Unfused(), H100).predicted_us + pointwise.us(H100)
        ours = plan_ours(fused, H100, may_split=True)
        if ours.predicted_us <= FUSED[ours.bound].allowed_us(inductors_us, H100):
            taken += 1
            recorded_us = products * timing.us + 2 + pointwise.moved_bytes / 2.9e6
            assert recorded_us / ours.predicted_us >= 0.97, bare
    assert taken >= len(RECORDED["h100"]) // 4
