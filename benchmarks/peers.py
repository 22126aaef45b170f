"""Each contender's way of making a collective call. None means that it has no such call."""

import ctypes
import importlib.util
import mmap
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import fusedcomm

Call = Callable[[], object]
# From a collective's name, output and input. In-place collectives use only the output.
Peer = Callable[[str, Tensor, Tensor], Call | None]


def torch_group(group: Any, name: str, out: Tensor, given: Tensor) -> Call | None:
    calls: dict[str, Call] = {
        "allreduce": partial(dist.all_reduce, out, group=group),
        "broadcast": partial(dist.broadcast, out, 0, group=group),
        "allgather": partial(dist.all_gather_into_tensor, out, given, group=group),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, out, given, group=group),
        "alltoall": partial(dist.all_to_all_single, out, given, group=group),
    }
    return calls.get(name)


def ours(name: str, out: Tensor, given: Tensor) -> Call | None:
    if name == "adasum":
        return partial(fusedcomm.allreduce_, out, op=fusedcomm.Adasum)
    return torch_group(None, name, out, given)


def ours_directly(name: str, out: Tensor, given: Tensor) -> Call | None:
    """Our lowest-overhead public call, which skips torch's wrapper."""
    group: Any = dist.group.WORLD
    return partial(group.allreduce_now, out) if name == "allreduce" else None


def open_mpi(name: str, out: Tensor, given: Tensor) -> Call | None:
    from mpi4py import MPI

    world: Any = MPI.COMM_WORLD
    if out.dtype != torch.float32 and name in ("allreduce", "reduce_scatter"):
        return None
    a, b = (
        t.numpy() if t.dtype == torch.float32 else t.view(torch.int16).numpy() for t in (given, out)
    )
    calls: dict[str, Call] = {
        "allreduce": partial(world.Allreduce, MPI.IN_PLACE, b),
        "broadcast": partial(world.Bcast, b),
        "allgather": partial(world.Allgather, a, b),
        "reduce_scatter": partial(world.Reduce_scatter_block, a, b),
        "alltoall": partial(world.Alltoall, a, b),
    }
    return calls.get(name)


def horovod(name: str, out: Tensor, given: Tensor) -> Call | None:
    import horovod.torch as hvd

    hvd.init()
    ops = {"allreduce": hvd.Sum, "adasum": hvd.Adasum}
    usable = name in ops and out.dtype == torch.float32
    return partial(hvd.allreduce_, out, op=ops[name]) if usable else None


def memcpy(name: str, out: Tensor, given: Tensor) -> Call | None:
    if name != "allreduce":
        return None
    return lambda: ctypes.memmove(given.data_ptr(), out.data_ptr(), out.nbytes)


def bare_loop(folder: Path) -> Peer:
    rank, library = dist.get_rank(), folder / "floor.so"
    if rank == 0:
        source = Path(__file__).with_name("floor.cpp")
        subprocess.run(
            ["c++", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True
        )
    dist.barrier()
    floor = ctypes.CDLL(str(library))
    floor.sum.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as own:
        own.truncate(floor.shared_bytes())
        with open(fusedcomm.broadcast_object(own.name), "r+b") as file:
            shared = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        dist.barrier()

    def peer(name: str, out: Tensor, given: Tensor) -> Call | None:
        usable = name == "allreduce" and out.dtype == torch.float32 and out.nbytes % 2**17 == 0
        return (
            partial(floor.sum, shared.data_ptr(), rank, out.data_ptr(), len(out))
            if usable
            else None
        )

    return peer


def available(folder: Path) -> dict[str, Peer]:
    """A collective."""
    fusedcomm.init()
    peers: dict[str, Peer] = {"fusedcomm": ours, "fusedcomm, allreduce_now": ours_directly}
    peers["gloo"] = partial(torch_group, dist.new_group(backend="gloo"))
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        peers["Open MPI"] = open_mpi
        if importlib.util.find_spec("horovod"):
            peers["Horovod"] = horovod
    if dist.get_world_size() == 2:
        peers["bare loop"] = bare_loop(folder)
    return peers | {"memcpy": memcpy}
