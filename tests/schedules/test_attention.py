import csv
import statistics

from schedules.attention import Attention, library_us
from schedules.target import target_named
from tests.support.recordings import SAMPLE


def test_the_recorded_times_are_predicted():
    with SAMPLE.with_name("library_attention_sample.csv").open() as file:
        _, *rows = csv.reader(file)
    ratios = [
        library_us(Attention(*map(int, sizes), causal=sizes[1] != "1"), target_named("h100")) / float(us)
        for *sizes, us in rows
    ]
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= 0.12
    assert 0.95 <= statistics.geometric_mean(ratios) <= 1.05
