"""The model of what Inductor would fuse and store."""

import torch

from inductor_ext.plan.baseline import Boundary, cheapest_cut, forced_into_memory, is_unrolled
from schedules.planning import Unfused
from tests.plan.growth.graphs import Traced, names
from tests.support.harness import F32, meta

X, W = meta(100, 64), meta(64, 256)


def test_a_widening_is_left_to_the_kernel_that_reads_it():
    traced = Traced(lambda x, w: ((x @ w).relu() * torch.ones(256, device="meta")).sum(0), X, W)
    members = [traced["mm"], traced["relu"], traced["mul"]]
    assert names(cheapest_cut(members, members[:1])) == ["mm", "relu"]


def test_what_the_library_reads_has_to_be_stored():
    traced = Traced(
        lambda x, w, v: ((x @ w) * torch.ones(256, device="meta")) @ v, X, W, meta(256, 8, dtype=F32)
    )
    members = [traced["mm"], traced["mul"]]
    assert names(cheapest_cut(members, members[:1])) == ["mm", "mul"]


def test_only_what_is_never_stored_is_forced_into_memory():
    traced = Traced(lambda x, w: (x.exp().sum(0), x.tanh() @ w), X, W)
    assert names(forced_into_memory([traced["exp"], traced["tanh"]])) == ["exp"]


def test_a_short_reduction_is_unrolled():
    traced = Traced(lambda x: (x.sum(1), x.amax(0)), meta(8, 7))
    assert (is_unrolled(traced["sum"]), is_unrolled(traced["amax"])) == (True, False)


def test_an_output_that_is_concatenated_costs_a_copy():
    traced = Traced(lambda x, w, y: torch.cat([(x @ w).relu(), y]), X, W, meta(5, 256))
    boundary = Boundary([traced["mm"], traced["relu"]], [], [traced["relu"]], traced.fusion.computable)
    assert boundary.added() == Unfused(launches=1, moved_bytes=2 * 100 * 256 * 2)


def test_an_op_that_we_lack_costs_a_reduction_its_fusion():
    traced = Traced(lambda x: (x.sum(-1) + 1).cumsum(0), X)
    members = [traced["sum"], traced["add"]]
    work, cause = Boundary(members, [], members[1:], traced.fusion.computable).beyond_inductors_kernel(
        members
    )
    assert work.launches == 1 and "cumsum" in cause
