"""python -m benchmarks.horovod [--ranks 2] [--turns 15]"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import fusedcomm
from benchmarks.launch import on_ranks
from benchmarks.turns import Timing, take_turns
from fusedcomm.backend.world import world_communicator


def _burst(tensors: list[torch.Tensor]) -> None:
    for handle in [fusedcomm.allreduce_async_(tensor) for tensor in tensors]:
        fusedcomm.synchronize(handle)


def measure(turns: int) -> tuple[dict[str, Timing], float]:
    """Timings on ordinary float32 tensors, and the share of a core that an idle rank uses."""
    fusedcomm.init()
    comm = world_communicator()
    torch.manual_seed(comm.rank)
    small, large = torch.randn(2**10), torch.randn(2**22)
    if not fusedcomm.allreduce(torch.ones_like(large), op=fusedcomm.Sum).eq(comm.size).all():
        raise RuntimeError("a named allreduce summed wrongly")
    # Repeated sums cannot overflow zeros, and repeated Adasums and means of equal values keep them.
    calls: dict[str, Callable[[], object]] = {
        "Sum, ordered, 16 MiB": partial(comm.allreduce, [torch.zeros_like(large)], "sum"),
        "Adasum, ordered, 16 MiB": partial(comm.allreduce, [large.clone()], "adasum"),
        "200 `allreduce_async_` of 64 B": partial(_burst, [torch.ones(16) for _ in range(200)]),
    }
    for size, tensor in {"4 KiB": small, "16 MiB": large}.items():
        calls[f"`allreduce`, {size}"] = partial(fusedcomm.allreduce, tensor, name="x")
        calls[f"`allreduce_`, {size}"] = partial(fusedcomm.allreduce_, tensor.clone(), name="x")
    timings = take_turns(calls, turns, turn_seconds=0.04)
    dist.barrier()
    start = time.process_time()
    time.sleep(1)
    idle = time.process_time() - start
    fusedcomm.shutdown()
    return timings, idle


def main() -> None:
    parser = argparse.ArgumentParser(description="Times Adasum and the named ops.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    timings, idle = on_ranks(args.ranks, measure, args.turns)
    print("| Call | Median, µs | Quartiles, µs |\n|---|---|---|")
    for name, timing in timings.items():
        low, median, high = (f"{timing[key] * 1e6:,.0f}" for key in ("low", "median", "high"))
        print(f"| {name} | {median} | {low} to {high} |")
    adasum, plain = (timings[f"{op}, ordered, 16 MiB"]["median"] for op in ("Adasum", "Sum"))
    print(
        f"\nAdasum takes {adasum / plain:.2f} times a sum. An idle rank uses {idle:.3%} of a core."
    )


if __name__ == "__main__":
    main()
