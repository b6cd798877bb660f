"""Two gloo ranks on loopback, with our kernels in the simulator."""

import copy
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from inductor_ext.region.values import Apply
from tests.support.harness import OPTIONS, launches
from tests.support.process import Process, without_a_gpu

RANKS = 2


def join(rank, store):
    dist.init_process_group(
        "gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS, timeout=timedelta(minutes=2)
    )


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    home = tmp_path_factory.mktemp("ranks")
    with (
        Process(without_a_gpu(home) | {"GLOO_SOCKET_IFNAME": "lo"}) as first,
        Process(without_a_gpu(home) | {"GLOO_SOCKET_IFNAME": "lo"}) as second,
        ThreadPoolExecutor(RANKS) as pool,
    ):
        processes = first, second

        def run(function, *args):
            return list(pool.map(lambda rank: processes[rank].call(function, rank, *args), range(RANKS)))

        for process in processes:
            process.call(int)
        run(join, home / "store")
        yield run


class Block(nn.Sequential):
    def forward(self, x):
        """Dynamo starts no graph in one of torch's own modules that a wrapper calls."""
        return super().forward(x)


def data_parallel(model):
    """With buckets so small that Dynamo splits the graph between them."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)


def fully_sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


def tensor_parallel(model):
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)


def training_step(rank, parallelise):
    torch._dynamo.reset()
    torch.manual_seed(0)
    alone = Block(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 24))
    x, model = torch.randn(RANKS, 20, 32), parallelise(copy.deepcopy(alone))
    share = slice(None) if parallelise is tensor_parallel else rank
    with launches() as seen:
        output = torch.compile(model, backend="inductor_ext", options=OPTIONS)(x[share])
        forward = len(seen)
        output.square().mean().backward()
    alone(x).square().mean().backward()
    torch.testing.assert_close(output, alone(x)[share])
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        whole = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        torch.testing.assert_close(whole, theirs.grad)
    return [sum(len(spec.region.dots) for spec in specs) for specs in (seen[:forward], seen[forward:])]


@pytest.mark.parametrize(
    "parallelise", [pytest.param(data_parallel, marks=pytest.mark.slow), fully_sharded, tensor_parallel]
)
@pytest.mark.sampled
def test_a_training_step_matches_one_process_with_every_product_ours(on_ranks, parallelise):
    assert on_ranks(training_step, parallelise) == [[2, 4]] * RANKS


def around_a_collective(rank):
    def fn(x, w):
        product = x @ w
        total = collectives.all_reduce(product, "sum", dist.group.WORLD)
        return product.tanh() * total

    torch.manual_seed(rank)
    args = torch.randn(20, 32), torch.randn(32, 16)
    with launches() as seen:
        got = torch.compile(fn, backend="inductor_ext", options=OPTIONS, fullgraph=True)(*args)
    torch.testing.assert_close(got, fn(*args))
    return [(x.region.kind, [v.op for v in x.region.values if isinstance(v, Apply)]) for x in seen]


def test_fusion_does_not_cross_a_collective(on_ranks):
    assert on_ranks(around_a_collective) == [[("matmul", [])]] * RANKS
