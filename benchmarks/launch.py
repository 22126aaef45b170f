"""Starts the ranks of one benchmark."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def on_ranks(size: int, function: Callable[..., Any], *args: Any) -> Any:
    """Rank 0's result, from ranks of one thread each whose default group is fusedcomm's."""
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_rank, (size, Path(folder), function, args), size, start_method="fork")
        return torch.load(Path(folder) / "result")


def join(rank: int, size: int, folder: Path) -> None:
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("fusedcomm", (folder / "store").as_uri(), rank=rank, world_size=size)


def _rank(rank: int, size: int, folder: Path, function: Callable[..., Any], args: Any) -> None:
    join(rank, size, folder)
    result = function(*args)
    if rank == 0:
        torch.save(result, folder / "result")
    dist.barrier()
    dist.destroy_process_group()


def pose_as_another_host(rank: int) -> None:
    """Lets ranks run NCCL on one GPU, which it refuses only if it takes them for one host's."""
    os.environ.update(FUSEDCOMM_CUDA_LINK="nccl", NCCL_HOSTID=f"host-of-rank-{rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
