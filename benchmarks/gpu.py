"""The kernels against a device-to-device copy, and a one-rank step against DDP's.

python -m benchmarks.gpu
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusedcomm.backend.world import world_communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.self_test import kernel_problem, kernels_for
from fusedcomm.comm.cuda.shard import Shard
from fusedcomm.options import Options
from fusedcomm.training.data_parallel import DataParallel

Row = tuple[str, float, float]  # what is compared, the ratio, and its target


def seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median of five series, each with the host's share of the time."""
    times = []
    for _ in range(6):  # the first warms up
        system.streams(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        system.streams(device).synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])


def kernel_rows(device: torch.device, numel: int, repeats: int) -> list[Row]:
    kernels, counts = kernels_for(device), [numel // 32] * 32
    tensors = [torch.randn(count, device=device) for count in counts]
    flat, rows = torch.empty(numel, device=device), torch.randn(2, numel, device=device)
    views = list(flat.split(counts))
    flags = torch.zeros(len(counts), dtype=torch.int32, device=device)
    shard = Shard(counts, 0, 1, device)
    sums = torch.stack([kernels.measure(shard, rows, 2, 1)] * 2)

    def with_torch() -> None:
        torch._foreach_copy_(views, tensors)
        flat.mul_(0.5)

    def adasum() -> None:
        kernels.measure(shard, rows, 2, 1)
        kernels.combine(shard, rows, 2, 1, sums, flat[None])

    copy = seconds(lambda: flat.copy_(rows[0]), device, repeats)
    pack = seconds(lambda: kernels.convert(views, tensors, 0.5, flags), device, repeats)
    unpack = seconds(lambda: kernels.convert(tensors, views, 2.0), device, repeats)
    return [
        ("pack / copy bandwidth", copy / pack, 0.85),
        ("unpack / copy bandwidth", copy / unpack, 0.85),
        ("pack / _foreach_copy_ and scale", seconds(with_torch, device, repeats) / pack, 1),
        # It reads two rows twice and writes one, where a copy reads one and writes one.
        ("Adasum / copy bandwidth", 2.5 * copy / seconds(adasum, device, repeats), 0.7),
    ]


def step_row(device: torch.device, width: int, repeats: int) -> Row:
    dist.init_process_group("fusedcomm", store=dist.HashStore(), rank=0, world_size=1)
    ours, theirs = (
        nn.Sequential(*(nn.Linear(width, width) for _ in range(16))).to(device) for _ in range(2)
    )
    parallel = DataParallel(world_communicator(), ours, Options())
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    batch = torch.randn(256, width, device=device)

    def time_steps(model: nn.Module) -> float:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return seconds(step, device, repeats)

    with parallel.reducing(True):
        our_time = time_steps(ours)
    their_time = time_steps(DistributedDataParallel(theirs, process_group=group))
    parallel.close()
    dist.destroy_process_group()
    return "one-rank steps / DDP's", their_time / our_time, 1


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    device = torch.device("cuda", 0)
    if problem := kernel_problem(device):
        raise SystemExit(f"The kernels cannot be used: {problem}")
    print(f"{torch.cuda.get_device_name(device)}. Higher is faster; targets are for an H100.")
    for name, ratio, target in [*kernel_rows(device, 2**27, 20), step_row(device, 2048, 20)]:
        print(f"{name:34}{ratio:6.2f}   target {target:.2f}{'' if ratio >= target else '  MISSED'}")


if __name__ == "__main__":
    main()
