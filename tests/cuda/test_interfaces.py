"""Named ops, Horovod's optimizer and torch's own layers on device tensors, against one process."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fusedcomm as fc
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import NativeKernels
from tests.cuda.machine import ON_GPU, occupy
from tests.cuda.test_links import IPC, NCCL, on_link

LAYOUTS = [(IPC, 2), (NCCL, 2), *[(NCCL, 1)] * ON_GPU]


def call_named_ops(rank, size, device):
    def mine(rows=size):
        return torch.full((rows, 3), rank + 1.0, device=device)

    numbers, total = list(range(1, size + 1)), size * (size + 1) / 2
    starts = [
        lambda: (fc.allreduce_async(mine(), name="a", op=fc.Sum, postscale_factor=2), 2 * total),
        lambda: (fc.allreduce_async(mine(2**17), name="large", op=fc.Sum), total),
        lambda: (fc.allreduce_async(mine().cpu(), name="on the host", op=fc.Sum), total),
        lambda: (fc.allreduce_async_(mine(), name="b", op=fc.Adasum), total / size),
        lambda: (fc.broadcast_async(mine(), size - 1, name="c"), size),
        lambda: (fc.reducescatter_async(mine(), name="d", op=fc.Sum), total),
    ]
    for handle, want in [start() for start in starts[:: 1 if rank % 2 else -1]]:
        got = fc.synchronize(handle)
        torch.testing.assert_close(got, torch.full_like(got, want))
    assert fc.allgather(mine(rank + 1))[:, 0].tolist() == [n for n in numbers for _ in range(n)]
    assert fc.alltoall(mine())[:, 0].tolist() == numbers
    leaf = mine().requires_grad_()
    fc.allreduce(leaf, op=fc.Sum).sum().backward()
    assert leaf.grad.eq(size).all() and leaf.grad.device == device
    sparse = fc.sparse_allreduce_async(mine().to_sparse(), "e", fc.Sum)()
    assert sparse.to_dense().eq(total).all()
    if rank == 0:
        assert fc.allreduce(mine(), op=fc.Sum).eq(1).all()
    fc.join()


def submit_from_a_side_stream(rank, size, device):
    """The background thread sends an input that is still being made."""
    streams = system.streams(device)
    with streams.stream(streams.Stream(device)):
        source, ones = torch.zeros(2**12, device=device), torch.ones(2**12, device=device)
        occupy(0.1)
        NativeKernels().convert([source], [ones], rank + 1)
        handle = fc.allgather_async(source, name="late")
        while not fc.poll(handle):
            time.sleep(0.001)
        assert fc.synchronize(handle).view(size, -1).mean(1).tolist() == list(range(1, size + 1))
    assert ON_GPU or "fusedcomm named ops" in streams.threads_with_a_device


def network(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 30), nn.Tanh(), nn.Linear(30, 5)).to(device)


def train(model, inputs, wrap=lambda optimizer: optimizer):
    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    for batch in inputs:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def train_in_every_way(rank, size, device):
    batches = torch.randn(3, size, 2, 6, generator=torch.Generator().manual_seed(1)).to(device)
    want, mine = train(network(device), batches), batches[:, rank]
    model = network(device, seed=rank)
    fc.broadcast_parameters(model.state_dict(), 0)
    torch.testing.assert_close(train(model, mine, fc.DistributedOptimizer), want)
    for hook in None, default_hooks.allreduce_hook:
        model = DistributedDataParallel(network(device, seed=rank), bucket_cap_mb=0.0002)
        if hook:
            model.register_comm_hook(None, hook)
        torch.testing.assert_close(train(model, mine), want)
    if ON_GPU:
        model = fully_shard(network(device), mesh=init_device_mesh("cuda", (size,)))
        torch.testing.assert_close([p.full_tensor() for p in train(model, mine)], want)


def normalise_across_ranks(rank, size, device):
    torch.manual_seed(0)
    whole, weights = torch.randn(2, size, 4, 3).to(device)
    central = nn.BatchNorm1d(3).to(device)
    layer = fc.SyncBatchNorm(3).to(device)
    layers = [layer, *[nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(central))] * ON_GPU]
    central(whole.requires_grad_().flatten(0, 1)).backward(weights.flatten(0, 1))
    for layer in layers:
        mine = whole[rank].detach().requires_grad_()
        layer(mine).backward(weights[rank])
        torch.testing.assert_close(mine.grad, whole.grad[rank])
        torch.testing.assert_close(layer.running_var, central.running_var)


@pytest.mark.parametrize(("link", "size"), LAYOUTS)
def test_every_interface_takes_device_tensors(link, size):
    def body(rank, device):
        fc.init()
        call_named_ops(rank, size, device)
        submit_from_a_side_stream(rank, size, device)
        train_in_every_way(rank, size, device)
        normalise_across_ranks(rank, size, device)
        fc.shutdown()
        dist.destroy_process_group()

    on_link(link, size, body)
