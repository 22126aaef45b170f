"""`dist.all_reduce` on ordinary float32 tensors, against gloo."""

from functools import partial

import torch
import torch.distributed as dist

from benchmarks.turns import Timing, take_turns

SIZES = {
    "4 B": 4,
    "4 KiB": 2**12,
    "64 KiB": 2**16,
    "1 MiB": 2**20,
    "16 MiB": 2**24,
    "64 MiB": 2**26,
}


def measure(turns: int) -> dict[str, dict[str, Timing]]:
    groups = {"fusedcomm": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    size = dist.get_world_size()
    results = {}
    for label, nbytes in SIZES.items():
        tensor = torch.empty(nbytes // 4)
        for name, group in groups.items():
            dist.all_reduce(tensor.fill_(dist.get_rank() + 1), group=group)
            if not tensor.eq(size * (size + 1) // 2).all():
                raise RuntimeError(f"{name} summed {label} wrongly")
        tensor.zero_()  # which repeated sums cannot overflow
        calls = {name: partial(dist.all_reduce, tensor, group=g) for name, g in groups.items()}
        results[label] = take_turns(calls, turns, turn_seconds=0.04)
    return results
