"""python -m benchmarks.hosts [--turns 9]

`dist.all_reduce` on 2 hosts of 2 ranks against flat gloo: the time, and the bytes on the link.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.namespaces import NotPermitted, link_bytes, torchrun
from benchmarks.turns import take_turns

SIZES = [4, 2**12, 2**16, 2**20, 2**24, 2**26]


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


def measure(turns: int) -> None:
    dist.init_process_group("fusedcomm")
    groups = {"fusedcomm": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    table = ["| Bytes | fusedcomm, µs | gloo, µs | fusedcomm, link bytes | gloo, link bytes |"]
    table.append("|---" * 5 + "|")
    for nbytes in SIZES:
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
    if dist.get_rank() == 0:
        print(*table, sep="\n")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    turns = parser.parse_args().turns
    if dist.is_torchelastic_launched():
        measure(turns)
        return
    try:
        torchrun([2, 2], ["-m", "benchmarks.hosts", f"--turns={turns}"], limit=120 + 10 * turns)
    except NotPermitted as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
