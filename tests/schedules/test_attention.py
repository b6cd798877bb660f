import csv
import statistics

from schedules.target import target_named
from schedules.vendor.attention import Attention, library_us, recorded_us
from tests.support.recordings import SAMPLE


def test_the_recorded_times_are_predicted():
    with SAMPLE.with_name("library_attention_sample.csv").open() as file:
        _, *rows = csv.reader(file)
    ratios = [
        recorded_us(Attention(*map(int, sizes), causal=sizes[1] != "1"), target_named("h100")) / float(us)
        for *sizes, us in rows
    ]
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= 0.12
    assert 0.95 <= statistics.geometric_mean(ratios) <= 1.05


def test_a_step_of_decoding_pays_no_replay_and_reads_its_keys_from_dram():
    """It was recorded at 13.5 us, with its 16 MB of keys and values in L2."""
    step, h100 = Attention(1, 1, 4096, 32, 8, 128), target_named("h100")
    assert abs(recorded_us(step, h100) / 13.5 - 1) < 0.1
    assert 16.8e6 / h100.rates.dram_gb_per_s / 1e3 + h100.rates.launch_us < library_us(step, h100) < 13.5
