import random

import pytest

from schedules.reduction import Reduction, column_splits, deduce, shrink
from schedules.target import target_named, targets

H100 = target_named("h100")


def softmax(rows, columns):
    return Reduction(rows, columns, write_bytes=2, passes=2)


@pytest.mark.parametrize("name", targets())
def test_every_schedule_and_all_that_it_shrinks_to_covers_the_row(name):
    target, rng = target_named(name), random.Random(0)
    for _ in range(400):
        rows, columns = (int(2 ** rng.uniform(0, 20)) for _ in range(2))
        item = rng.choice([1, 2, 4, 8])
        vector = rng.choice([1, 2, 16 // item])
        problem = Reduction(
            rows,
            columns,
            item * rng.randint(1, 3),
            item,
            item,
            vector,
            rng.random() < 0.3,
            passes=rng.randint(1, 3),
        )
        schedule, steps = deduce(problem, target), 0
        while schedule:
            assert schedule.streamed or schedule.block_columns * schedule.slices >= columns
            assert schedule.block_columns % (schedule.threads_per_row * schedule.vector) == 0
            assert 1 <= schedule.warps_per_row <= schedule.warps <= 1024 // target.chip.warp_size
            assert all(
                n & (n - 1) == 0 for n in (schedule.warps, schedule.block_columns, schedule.rows_per_block)
            )
            schedule, steps = shrink(problem, schedule, target, "registers"), steps + 1
            assert steps < 40


@pytest.mark.parametrize(
    ("columns", "threads_per_row", "streamed"),
    [(64, 8, False), (1024, 32, False), (8192, 256, False), (32768, 1024, False), (262144, 1024, True)],
)
def test_the_levels_follow_the_row_length(columns, threads_per_row, streamed):
    schedule = deduce(softmax(16384, columns), H100)
    assert (schedule.vector, schedule.threads_per_row, schedule.streamed) == (8, threads_per_row, streamed)


def test_a_warp_of_64_holds_twice_the_row():
    assert deduce(softmax(65536, 2048), H100).warps_per_row == 2
    assert deduce(softmax(65536, 2048), target_named("mi300x")).warps_per_row == 1


def test_a_length_between_powers_of_two_wastes_no_lanes():
    schedule = deduce(softmax(16384, 6144), H100)
    assert schedule.block_columns * schedule.slices == 6144


def test_only_few_long_rows_are_split():
    assert column_splits(softmax(4, 1 << 20), H100) * 4 >= H100.chip.multiprocessors
    assert column_splits(softmax(4, 4096), H100) == 1
    assert column_splits(softmax(4096, 1 << 20), H100) == 1
