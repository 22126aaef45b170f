"""python -m benchmarks.hosts [--rate 1gbit] [--delay 0] [--sizes ...] [--models ...] [--turns 5]

Two hosts of two ranks: `dist.all_reduce` against flat gloo, with the bytes on the link, and whole
Lightning steps against DDP.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.namespaces import NotPermitted, link_bytes, torchrun
from benchmarks.turns import take_turns
from benchmarks.workloads import read_case

SIZES = [4, 2**12, 2**16, 2**20, 2**24, 2**26]
MODELS = ["mlp", "transformer", "tiny"]


def bytes_per_call(call: Callable[[], object], count: int) -> float:
    """A run without calls measures what the barriers around them cost."""

    def traffic(calls: int) -> int:
        dist.barrier()
        before = link_bytes()
        dist.barrier()
        for _ in range(calls):
            call()
        dist.barrier()
        after = link_bytes()
        dist.barrier()
        return after - before

    return (traffic(count) - traffic(0)) / count


def allreduce_table(sizes: list[int], turns: int) -> list[str]:
    dist.init_process_group("fusedcomm")
    groups = {"fusedcomm": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    table = ["| Bytes | fusedcomm, µs | gloo, µs | fusedcomm, link bytes | gloo, link bytes |"]
    table.append("|---" * 5 + "|")
    for nbytes in sizes:
        tensor = torch.empty(nbytes // 4)
        calls = {name: partial(dist.all_reduce, tensor, group=g) for name, g in groups.items()}
        for name, call in calls.items():
            tensor.fill_(dist.get_rank() + 1)
            call()
            if not tensor.eq(10).all():
                raise RuntimeError(f"{name} summed {nbytes} bytes wrongly")
        tensor.zero_()  # which repeated sums cannot overflow
        times = take_turns(calls, turns, turn_seconds=0.08)
        cells = [f"{times[name]['median'] * 1e6:,.0f}" for name in calls]
        cells += [f"{bytes_per_call(c, 50 if nbytes < 2**20 else 2):,.0f}" for c in calls.values()]
        table.append(f"| {nbytes:,} | {' | '.join(cells)} |")
    dist.barrier()
    dist.destroy_process_group()
    return table


def measure(args: argparse.Namespace) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    show: Callable[..., None] = (
        partial(print, sep="\n", flush=True) if rank == 0 else lambda *_: None
    )
    if args.sizes:
        show(*allreduce_table(args.sizes, args.turns), "")
    if args.models:
        from benchmarks.host_steps import steps_table  # which takes seconds to import Lightning

        for line in steps_table(args.models, args.turns, store, rank, size):
            show(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="1gbit", help="of the link each way, or 'none'")
    parser.add_argument("--delay", type=float, default=0, help="of the link each way, in ms")
    parser.add_argument("--sizes", type=int, nargs="*", default=SIZES, help="in bytes")
    parser.add_argument("--models", nargs="*", default=MODELS, help="such as mlp+bf16")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if args.turns < 2:
        parser.error("--turns must be at least 2")
    for model in args.models:
        read_case(model)
    if dist.is_torchelastic_launched():
        measure(args)
        return
    try:
        command = ["-m", "benchmarks.hosts", *sys.argv[1:]]
        limit = 120 + 60 * args.turns * (1 + len(args.models))
        torchrun([2, 2], command, limit, None if args.rate == "none" else args.rate, args.delay)
    except NotPermitted as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
