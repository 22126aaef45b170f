"""Collectives on ordinary tensors. A size is that of a rank's largest buffer."""

import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import peers
from benchmarks.launch import join, on_ranks
from benchmarks.turns import take_turns
from benchmarks.workloads import resnet50_sizes

NAMES = ["allreduce", "allgather", "broadcast", "reduce_scatter", "alltoall", "adasum", "fused"]
SIZES = [4, 2**12, 2**16, 2**20, 2**24, 2**26, 2**28]
Row = dict[str, Any]


def run(ranks: int, **choices: Any) -> list[Row]:
    """Under each installed MPI's launcher, so that it can take turns with us in the same ranks."""
    launchers = _launchers(ranks) if importlib.util.find_spec("mpi4py") else {}
    runs: list[list[Row]] = []
    if "Open MPI" not in launchers:  # whose ranks time all other peers too
        with tempfile.TemporaryDirectory() as folder:
            runs.append(on_ranks(ranks, partial(measure, Path(folder), None, **choices)))
    for name, launcher in launchers.items():
        with tempfile.TemporaryDirectory() as folder:
            program = sys.executable, "-m", __name__, folder, name, json.dumps(choices)
            subprocess.run([*launcher, "-n", str(ranks), *program], check=True)
            runs.append(json.loads((Path(folder) / "rows.json").read_text()))
    for row, *others in zip(*runs, strict=True):
        for other in others:
            row["seconds"] = other["seconds"] | row["seconds"]
    return runs[0]


def _launchers(ranks: int) -> dict[str, list[str]]:
    """Both MPIs have files of the same names, so Intel's is in a folder of its own."""
    found = {}
    if mpirun := shutil.which("mpirun", path=str(Path(sys.executable).parent)):
        found["Open MPI"] = [mpirun, "--oversubscribe", "--bind-to", "none"]
        found["Open MPI"] += ["--allow-run-as-root"] * (os.geteuid() == 0)
        found["Open MPI"] += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    if (root := os.environ.get("I_MPI_ROOT")) and ranks <= len(os.sched_getaffinity(0)):
        settings = [f"MPI4PY_LIBMPI={root}/lib/libmpi.so.12", "I_MPI_FABRICS=shm", "I_MPI_PIN=0"]
        found["Intel MPI"] = ["env", *settings, f"{root}/bin/mpiexec.hydra", "-hosts", "localhost"]
    return found


def measure(
    folder: Path,
    launcher: str | None,
    names: list[str],
    sizes: list[int],
    dtypes: list[str],
    turns: int,
) -> list[Row]:
    warnings.simplefilter("ignore", FutureWarning)  # the spellings that every torch release has
    contenders, rows = peers.available(folder, launcher), []
    for dtype, name in itertools.product(dtypes, names):
        for size in [0] if name == "fused" else sizes:
            if name == "fused":
                size, calls = _fused(getattr(torch, dtype))
            else:
                calls = _checked_calls(contenders, name, size, getattr(torch, dtype))
            case = {"ranks": dist.get_world_size(), "dtype": dtype, "name": name, "bytes": size}
            rows.append(case | {"seconds": take_turns(calls, turns, turn_seconds=0.03)})
    return rows


def _checked_calls(
    contenders: dict[str, peers.Peer], name: str, size: int, dtype: torch.dtype
) -> dict[str, peers.Call]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = size // dtype.itemsize
    part = max(1, count // ranks)
    sent = torch.arange(1, ranks + 1, dtype=dtype)[:, None]  # rank r sends r + 1 throughout
    # The lengths of the output and the input, and the output's rows.
    out_count, given_count, want = {
        "allreduce": (count, count, sent.sum()),
        "adasum": (count, 1, sent.mean()),
        "broadcast": (count, 1, sent[0]),
        "allgather": (part * ranks, part, sent),
        "reduce_scatter": (part, part * ranks, sent.sum()),
        "alltoall": (part * ranks, part * ranks, sent),
    }[name]
    out, given = torch.empty(out_count, dtype=dtype), torch.empty(given_count, dtype=dtype)
    calls = {who: call for who, peer in contenders.items() if (call := peer(name, out, given))}
    for who, call in calls.items():
        out.fill_(rank + 1), given.fill_(rank + 1)
        call()
        if not who.startswith(peers.FLOORS) and not out.view(want.numel(), -1).eq(want).all():
            raise RuntimeError(f"{who} gave a wrong {name} of {size} bytes on rank {rank}")
    if name == "allreduce":
        out.zero_()  # which repeated sums cannot overflow
    return calls


def _fused(dtype: torch.dtype) -> tuple[int, dict[str, peers.Call]]:
    """One allreduce of tensors shaped like ResNet-50's gradients."""
    tensors: list[Tensor] = [torch.zeros(n, dtype=dtype) for n in resnet50_sizes()]
    groups = {"fusedcomm": None, "gloo": dist.new_group(backend="gloo")}
    calls: dict[str, peers.Call] = {
        who: partial(dist.all_reduce_coalesced, tensors, group=g) for who, g in groups.items()
    }
    for who, call in calls.items():
        for tensor in tensors:
            tensor.fill_(1)
        call()
        if not all(tensor.eq(dist.get_world_size()).all() for tensor in tensors):
            raise RuntimeError(f"{who} gave a wrong fused sum")
    return sum(tensor.zero_().nbytes for tensor in tensors), calls


if __name__ == "__main__":
    from mpi4py import MPI

    shared = Path(sys.argv[1])
    join(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, shared)
    measured = measure(shared, sys.argv[2], **json.loads(sys.argv[3]))
    if dist.get_rank() == 0:
        (shared / "rows.json").write_text(json.dumps(measured))
    dist.destroy_process_group()
