from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import calibration, records
from benchmarks.cases import reductions
from benchmarks.cases.calibration import REHEARSED
from benchmarks.fitting import timings
from benchmarks.run.rehearsal import stand_in_cuda
from schedules import Matmul
from schedules.fitting import candidates, deduce
from schedules.target import target_named

H100 = target_named("h100")


def test_the_spread_has_the_models_choice_and_every_shape_of_tile():
    problem = Matmul(2048, 2048, 2048)
    spread, everything = calibration.spread(problem, H100), candidates(problem, H100)
    assert spread[0] == deduce(problem, H100)
    shapes = [{(each.tile.block_m, each.tile.block_n) for each in some} for some in (spread, everything)]
    assert shapes[0] == shapes[1]
    assert len(spread) < len(everything)


def test_a_case_yields_what_the_fit_reads(tmp_path, link):
    with stand_in_cuda():
        for record in calibration.calibrate(REHEARSED[0], rehearsal=True, link=link):
            context = {"measured": True, "environment": {"device": "h100"}}
            records.append(tmp_path / records.CALIBRATION, record | context)
    lines = records.read(tmp_path / records.CALIBRATION)
    assert {(line["tma"], line["dependent"]) for line in lines} == {
        (False, False),
        (False, True),
        (True, False),
    }
    library, *ours = timings.read([tmp_path])["h100"]
    assert library.choice is None
    assert len({timing.choice for timing in ours}) == 2
    assert {timing.problem for timing in ours} == {library.problem}


def test_a_reduction_is_timed_under_its_own_schedule(link):
    case = replace(reductions.reduction(reductions.softmax, 4, 64), options={"claim": "all"})
    with stand_in_cuda():
        record, dependent = calibration.calibrate(case, rehearsal=True, link=link)
    assert (record["dependent"], dependent["dependent"]) == (False, True)
    assert (record["kind"], record["problem"]["columns"], record["choice"]["streamed"]) == (
        "reduction",
        64,
        False,
    )


def test_a_wrong_kernel_is_not_timed(link):
    def kernels(*arguments):
        problem, runs = real(*arguments)
        return problem, dict.fromkeys(runs, lambda *tensors: torch.nn.init.ones_(tensors[-1]))

    real = calibration.kernels_of
    with (
        stand_in_cuda(),
        mock.patch.object(calibration, "kernels_of", kernels),
        pytest.raises(AssertionError, match="disagrees"),
    ):
        list(calibration.calibrate(REHEARSED[0], rehearsal=True, link=link))
