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

FLOORS = "memcpy", "torch's wrapper"  # which compute no result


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


class _Idle(dist.ProcessGroup):
    """Calls on it cost only what torch's wrapper does."""

    def allreduce(self, tensors: Any, opts: Any = None) -> None:  # type: ignore[override]
        pass


def wrapper(name: str, out: Tensor, given: Tensor) -> Call | None:
    return torch_group(_Idle(0, 1), name, out, given) if name == "allreduce" else None  # type: ignore[call-arg]


def mpi(name: str, out: Tensor, given: Tensor) -> Call | None:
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


def deepspeed(package: Path) -> Peer:
    """Its allreduce in shared memory, built with its own flags. None of its Python is needed."""
    from torch.utils import cpp_extension

    sources = [str(package / "ops/csrc/cpu/comm" / f) for f in ("shm_interface.cpp", "shm.cpp")]
    built = cpp_extension.load("deepspeed_shm_comm", sources, ["-O2", "-fopenmp"])
    job = str(fusedcomm.broadcast_object(os.getpid()))
    os.environ.update(LOCAL_SIZE=str(dist.get_world_size()), MASTER_PORT=job)
    built.initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    for path in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{job}_{dist.get_rank()}"):
        path.unlink()
    reduce = torch.ops.deepspeed.inference_all_reduce_.default

    def peer(name: str, out: Tensor, given: Tensor) -> Call | None:
        usable = name == "allreduce" and out.dtype == torch.float32  # halves need AVX-512
        return partial(reduce, out) if usable else None

    return peer


def available(folder: Path, launcher: str | None) -> dict[str, Peer]:
    """A collective. `launcher` names the MPI that has started the ranks."""
    fusedcomm.init()
    peers: dict[str, Peer] = {"fusedcomm": ours, "fusedcomm, allreduce_now": ours_directly}
    peers["torch's wrapper"] = wrapper
    if launcher == "Intel MPI":
        return {f"{who}, beside Intel MPI": peer for who, peer in peers.items()} | {launcher: mpi}
    peers["gloo"] = partial(torch_group, dist.new_group(backend="gloo"))
    if launcher is not None:
        peers[launcher] = mpi
        if importlib.util.find_spec("horovod"):
            peers["Horovod"] = horovod
    found = importlib.util.find_spec("deepspeed")
    if found and found.origin and dist.get_world_size() <= len(os.sched_getaffinity(0)):  # it spins
        peers["DeepSpeed"] = deepspeed(Path(found.origin).parent)
    if dist.get_world_size() == 2:
        peers["bare loop"] = bare_loop(folder)
    return peers | {"memcpy": memcpy}
