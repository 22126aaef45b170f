"""Runs each collective on real ranks, and times one beside gloo."""

import os
import pickle
import socket
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import Communicator, name_ranks
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.places import group_by_host, this_place
from fusedcomm.doctor.machine import Finding

_TIMEOUT = timedelta(seconds=60)
_SEE_ERRORS = "docs/errors.md goes from this message to its cure."


def as_launched(**where: Any) -> list[Finding]:
    try:
        dist.init_process_group("fusedcomm", timeout=_TIMEOUT, **where)
        comm = world_communicator()
        found = [Finding("transport", f"{comm.size} ranks over {comm.describe()}"), *_hosts(comm)]
        found += [*_collectives(comm), _bandwidth(comm)]
        dist.barrier()
        dist.destroy_process_group()
    except (RuntimeError, ValueError, OSError) as error:
        return [Finding("ranks", str(error), _SEE_ERRORS)]
    return found


def on_new_ranks(size: int) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            mp.start_processes(_rank, (size, Path(folder)), size, start_method="fork")
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            return [Finding("ranks", str(error).strip(), _SEE_ERRORS)]
        return list(pickle.loads((Path(folder) / "0").read_bytes()))


def _rank(rank: int, size: int, folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    found = as_launched(init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    (folder / str(rank)).write_bytes(pickle.dumps(found))


def _hosts(comm: Communicator) -> list[Finding]:
    names, places = zip(*allgather_object(comm, (socket.gethostname(), this_place())), strict=True)
    hosts = group_by_host(list(places))
    return [Finding("host", f"{name_ranks(ranks)} on {names[ranks[0]]}") for ranks in hosts]


def _collectives(comm: Communicator) -> list[Finding]:
    size, count = comm.size, 100_003
    sent = torch.arange(1.0, size + 1)[:, None]  # rank r sends r + 1 throughout

    def parts() -> list[list[torch.Tensor]]:
        return [[torch.full((count,), comm.rank + 1.0)] for _ in range(size)]

    trials: dict[str, tuple[Any, torch.Tensor]] = {
        "allreduce": (lambda out: comm.allreduce([t for (t,) in out]), sent.sum()),
        "adasum": (lambda out: comm.allreduce([t for (t,) in out], "adasum"), sent.mean()),
        "broadcast": (lambda out: comm.broadcast([t for (t,) in out], size - 1), sent[-1]),
        "allgather": (lambda out: comm.allgather(out, parts()[0]), sent),
        "alltoall": (lambda out: comm.alltoall(out, parts()), sent),
        "reduce_scatter": (
            lambda out: [comm.reduce_scatter(part, parts()) for part in out],
            sent.sum(),
        ),
    }
    found = []
    for name, (run, want) in trials.items():
        run(out := parts())
        right = torch.allclose(torch.stack([t for (t,) in out]), want)
        wrong = [rank for rank, fine in enumerate(allgather_object(comm, right)) if not fine]
        cure = "Set FUSEDCOMM_KERNELS=portable, and report this output as a bug." if wrong else ""
        found.append(Finding(name, f"wrong on {name_ranks(wrong)}" if wrong else "right", cure))
    return found


def _bandwidth(comm: Communicator) -> Finding:
    tensor = torch.zeros(4 * 2**20)
    groups = {"fusedcomm": None, "gloo": dist.new_group(backend="gloo", timeout=_TIMEOUT)}
    times: dict[str, list[float]] = {name: [] for name in groups}
    for _ in range(5):
        for name, group in groups.items():
            comm.barrier()
            start = time.perf_counter()
            dist.all_reduce(tensor, group=group)
            times[name].append(time.perf_counter() - start)
    rates = (
        f"{name} {tensor.nbytes / statistics.median(t) / 1e9:.2f} GB/s" for name, t in times.items()
    )
    return Finding("bandwidth", f"{', '.join(rates)} (allreduce of 16 MiB)")
