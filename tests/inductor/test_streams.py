"""Streams and memory pools inside one graph. The virtual GPU refuses a launch that races with another."""

import functools

import pytest
import torch
from torch._inductor.test_operators import realize

from tests.support.harness import F32, assert_accurate, randn, weight
from tests.virtual_gpu import gpu

pytestmark = [
    pytest.mark.virtual_gpu,
    pytest.mark.skipif(torch.__version__ < "2.14", reason="Inductor runs a whole graph on one stream"),
]

SIDE = 64
side_stream = functools.cache(lambda: torch.cuda.Stream())
pool = functools.cache(lambda: torch.cuda.MemPool())


def run(program, scope=side_stream, **options):
    """Our launches in `program(scope, x, w)`, whose results are checked."""
    chosen = scope()

    def build():
        return lambda x, w: program(chosen, x, w), (randn(SIDE, SIDE, dtype=F32), weight(SIDE, SIDE, F32))

    recorded = gpu.run(build, fullgraph=True, options={"claim": "all", **options})
    assert_accurate(recorded.result, recorded.eager, recorded.exact)
    return [launch for launch in recorded.launches if launch.kind == "ours"]


def segment_of(addresses):
    """The caching allocator's record of the memory around a tensor."""
    segments = torch.cuda.memory_snapshot()
    return next(each for each in segments if 0 <= addresses.start - each["address"] < each["total_size"])


def overwrites_an_input(launch):
    return not set(launch.reads).isdisjoint(launch.writes)


def forked(on_side):
    def program(side, x, w):
        h = x @ w
        side.wait_stream(torch.cuda.current_stream())
        u = h @ w
        with torch.cuda.stream(side):
            v = on_side(h, w)
        torch.cuda.current_stream().wait_stream(side)
        return u, v, h

    return program


@pytest.mark.parametrize(
    "on_side",
    [
        pytest.param(lambda h, w: h.softmax(-1), id="softmax", marks=pytest.mark.core),
        pytest.param(lambda h, w: (h @ w.t()).relu() @ w, id="two matmuls"),
    ],
)
def test_each_launch_stores_one_result_in_its_own_streams_memory(on_side):
    launches = run(forked(on_side))
    assert len({launch.stream for launch in launches}) == 2
    for launch in launches:
        assert [segment_of(each)["stream"] for each in launch.writes] == [launch.stream]


def test_a_value_that_is_read_after_the_wait_is_still_stored():
    def program(side, x, w):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            h = x @ w
            v = h.relu().exp()
        torch.cuda.current_stream().wait_stream(side)
        return h + v

    [launch] = run(program)
    assert (launch.stream, len(launch.writes)) == (side_stream().cuda_stream, 2)


def test_a_reader_does_not_fuse_into_a_launch_ahead_of_its_wait():
    def program(side, x, w):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            v = x.softmax(-1)
        h = x @ w
        torch.cuda.current_stream().wait_stream(side)
        return h + v

    softmax, product = sorted(run(program), key=lambda launch: launch.spec.region.kind, reverse=True)
    assert set(softmax.writes).isdisjoint(product.reads)


def last_read_on_the_side(side, x, w):
    h, ready, done = x @ w, torch.cuda.Event(), torch.cuda.Event()
    ready.record()
    u = h @ w
    with torch.cuda.stream(side):
        ready.wait()
        v = (x @ w.t()).relu() + h
        done.record()
    done.wait()
    return u, v


def last_read_where_it_was_made(side, x, w):
    h = x @ w
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        v = h @ w
    u = (x @ w.t()).relu() + h
    torch.cuda.current_stream().wait_stream(side)
    return u, v


@pytest.mark.parametrize(
    "program", [pytest.param(last_read_on_the_side, marks=pytest.mark.core), last_read_where_it_was_made]
)
def test_nothing_is_overwritten_that_another_stream_reads(program):
    launches = run(program)
    assert len(launches) == 3
    assert not any(map(overwrites_an_input, launches))


def test_a_buffer_that_stays_on_one_side_stream_is_reused():
    def program(side, x, w):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            v = realize(x.sin()).softmax(-1)
        torch.cuda.current_stream().wait_stream(side)
        return v

    [launch] = run(program)
    assert overwrites_an_input(launch)


@pytest.mark.core
@pytest.mark.parametrize("into_the_pool", [True, False], ids=["into the pool", "out of the pool"])
def test_an_output_lies_in_the_pool_that_its_op_was_under(into_the_pool):
    def entering(chosen, x, w):
        h = x @ w
        with torch.cuda.use_mem_pool(chosen):
            return h.softmax(-1)

    def leaving(chosen, x, w):
        with torch.cuda.use_mem_pool(chosen):
            h = x @ w
        return h.softmax(-1)

    launches = run(entering if into_the_pool else leaving, pool)
    in_pool = [segment_of(*launch.writes)["segment_pool_id"] == pool().id for launch in launches]
    assert in_pool == [not into_the_pool, into_the_pool]


def test_counters_are_stepped_on_their_own_streams():
    side, counters = side_stream(), [torch.zeros((), dtype=torch.int64, device="cuda") for _ in range(2)]

    def step(x, w):
        with torch.cuda.stream(side):
            for counter in counters:
                counter.add_(1)
        return (x @ w).relu()

    compiled = torch.compile(step, backend="inductor_ext", options={"claim": "all"}, fullgraph=True)
    inputs = randn(SIDE, SIDE), weight(SIDE, SIDE)
    torch.cuda.synchronize()
    with gpu.recording() as recorded:
        compiled(*inputs)
    torch.cuda.synchronize()
    assert {x.stream for x in recorded.launches if x.kind == "triton"} == {side.cuda_stream}
    assert [x.stream for x in recorded.launches if x.kind == "ours"] == [0]
    assert counters == [1, 1]
