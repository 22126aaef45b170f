"""Calls and steps over NCCL against torch's and tuned DDP's, and the kernels against a copy.

python -m benchmarks.gpu [two-ranks] [one-rank] [kernels]
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.launch import on_ranks, pose_as_another_host
from benchmarks.turns import take_turns
from benchmarks.workloads import WORKLOADS, Workload, resnet50_sizes
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import NativeKernels
from fusedcomm.comm.cuda.self_test import kernel_problem
from fusedcomm.comm.cuda.shard import Shard
from fusedcomm.options import Options
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.reducer.buckets import Bucket

Row = tuple[str, float, float]  # what is compared, the ratio, and its target
_TURNS = 9


def kernel_rows(device: torch.device, counts: list[int], turn_seconds: float) -> list[Row]:
    """On a bucket of float32 tensors with so many elements."""
    parameters = [torch.empty(count, device=device) for count in counts]
    gradients = [torch.randn_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    bucket, kernels = Bucket(parameters, None, prescale=0.5), NativeKernels()
    shard = Shard(counts, 0, 1, device)
    rows, result = torch.randn(2, shard.columns, device=device), bucket.flat[: shard.columns]
    sums = torch.stack([kernels.measure(shard, rows, 2, 1)] * 2)

    pairs = zip(bucket.views, gradients, strict=True)
    copies = [(view.data_ptr(), gradient.data_ptr(), view.numel()) for view, gradient in pairs]
    flags = torch.zeros(len(counts), dtype=torch.int32, device=device)

    def pack() -> None:
        for position, gradient in enumerate(gradients):
            bucket.pack(position, gradient)
        bucket.seal()

    def with_torch() -> None:
        torch._foreach_copy_(bucket.views, gradients)
        bucket.flat.mul_(0.5)

    def adasum() -> None:
        kernels.measure(shard, rows, 2, 1)
        kernels.combine(shard, rows, 2, 1, sums, result[None])

    contenders: dict[str, Callable[[], object]] = {
        "copy": partial(result.copy_, rows[0]),
        "pack": pack,
        "kernel": partial(kernels.copy, device, copies, (torch.float32,) * 2, 0.5, flags),
        "torch": with_torch,
        "unpack": partial(bucket.unpack, range(len(counts)), 2.0),
        "adasum": adasum,
    }
    took = _medians(contenders, device, turn_seconds)
    return [
        ("copy, TB/s", 2 * result.nbytes / took["copy"] / 1e12, 0),
        ("pack / copy bandwidth", took["copy"] / took["pack"], 0.85),
        ("unpack / copy bandwidth", took["copy"] / took["unpack"], 0.85),
        ("their kernel alone / copy", took["copy"] / took["kernel"], 0.85),
        ("pack / _foreach_copy_ and scale", took["torch"] / took["pack"], 1),
        # It reads two rows twice and writes one, where a copy reads one and writes one.
        ("Adasum / copy bandwidth", 2.5 * took["copy"] / took["adasum"], 0.7),
    ]


def step_row(device: torch.device, workload: Workload, turn_seconds: float) -> Row:
    network, batch, loss = workload
    ours, batch = network.to(device), batch.to(device)
    theirs = DistributedDataParallel(
        copy.deepcopy(ours), process_group=_torchs_group(device), gradient_as_bucket_view=True
    )
    parallel = DataParallel(world_communicator(), ours, Options())

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss(model(batch)).backward()
        optimizer.step()

    parallel.adopt([plain := torch.optim.AdamW(ours.parameters(), 1e-5)])
    fused = torch.optim.AdamW(theirs.parameters(), 1e-5, fused=True)
    contenders = {"ours": partial(step, ours, plain), "ddp": partial(step, theirs, fused)}
    with parallel.reducing(True):
        took = _medians(contenders, device, turn_seconds)
    parallel.close()
    return f"{dist.get_world_size()}-rank steps / tuned DDP's", took["ddp"] / took["ours"], 1


def call_rows(device: torch.device, calls: int) -> list[Row]:
    """What starting a bucket's allreduce and waiting for it cost the host."""
    flat, comm, group = (
        torch.zeros(1024, device=device),
        world_communicator(),
        _torchs_group(device),
    )
    starts: dict[str, Callable[[], Any]] = {
        "ours": partial(comm.allreduce, [flat], blocking=False),
        "torch": partial(group.allreduce, [flat]),
    }
    took: dict[str, list[float]] = {name: [] for name in starts}
    for name, start in [*starts.items()] * _TURNS:
        dist.barrier()
        begin = time.perf_counter()
        for handle in [start() for _ in range(calls)]:
            handle.wait()
        took[name].append(time.perf_counter() - begin)
        system.streams(device).synchronize(device)
    ours, torchs = (statistics.median(took[name]) / calls for name in starts)
    return [
        ("the host's µs for a call", ours * 1e6, 0),
        ("calls per host second / torch's", torchs / ours, 0.5),
    ]


def _torchs_group(device: torch.device) -> Any:
    return dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")


def _over_nccl(cards: int) -> list[tuple[str, list[Row]]]:
    """On two ranks. If they share a card, NCCL runs over sockets, and both contenders crawl."""
    if cards == 1:
        pose_as_another_host(dist.get_rank())
    torch.cuda.set_device(device := torch.device("cuda", dist.get_rank() % cards))
    steps = [(name, [step_row(device, WORKLOADS[name](), 0.15)]) for name in ("transformer", "mlp")]
    return [("4 KiB", call_rows(device, 20)), *steps]


def _medians(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, turn_seconds: float
) -> dict[str, float]:
    """Wall time, so the host's share counts too."""
    finish = partial(system.streams(device).synchronize, device)
    for call in [*contenders.values()] * 3:  # the first calls load code and lay out buckets
        call()
    finish()
    timings = take_turns(contenders, _TURNS, turn_seconds, finish)
    return {name: timing["median"] for name, timing in timings.items()}


def _large_transformer() -> Workload:
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, 0, batch_first=True) for _ in range(12)]
    return nn.Sequential(*layers), torch.randn(8, 512, 768), lambda output: output.square().mean()


def _show(case: str, rows: list[Row]) -> None:
    for name, ratio, target in rows:
        verdict = f"   target {target:.2f}{'  MISSED' * (ratio < target)}" if target else ""
        print(f"{case:20}{name:34}{ratio:6.2f}{verdict}", flush=True)


def _two_ranks() -> None:
    for case, rows in on_ranks(2, _over_nccl, torch.cuda.device_count()):
        _show(case, rows)


def _one_rank() -> None:
    device = torch.device("cuda", 0)
    dist.init_process_group("fusedcomm", store=dist.HashStore(), rank=0, world_size=1)
    _show("large transformer", [step_row(device, _large_transformer(), 0.3)])
    for name in "transformer", "mlp":
        _show(name, [step_row(device, WORKLOADS[name](), 0.15)])
    dist.destroy_process_group()


def _kernels() -> None:
    device = torch.device("cuda", 0)
    if problem := kernel_problem(device):
        raise SystemExit(f"The kernels cannot be used: {problem}")
    dist.init_process_group("fusedcomm", store=dist.HashStore(), rank=0, world_size=1)
    _show("32 x 16 MiB", kernel_rows(device, [2**22] * 32, 0.03))
    _show("ResNet-50", kernel_rows(device, resnet50_sizes(), 0.03))
    dist.destroy_process_group()


def main(names: list[str]) -> None:
    # Two ranks come first, while this process has not used CUDA and can still fork.
    parts = {"two-ranks": _two_ranks, "one-rank": _one_rank, "kernels": _kernels}
    if unknown := [name for name in names if name not in parts]:
        raise SystemExit(f"There is no part {unknown[0]!r}. The parts are {', '.join(parts)}.")
    if not torch.cuda.device_count():
        raise SystemExit("This benchmark needs a GPU.")
    for name, part in parts.items():
        if name in names or not names:
            part()
    print(f"On {torch.cuda.get_device_name(0)}. Higher is faster; targets are for an H100.")


if __name__ == "__main__":
    main(sys.argv[1:])
