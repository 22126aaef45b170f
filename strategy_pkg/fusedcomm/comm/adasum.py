"""Adasum over any Communicator, for transports that do not have it built in."""

import torch

from fusedcomm.comm.call import Tensors
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.gather import allgather_bytes
from fusedcomm.comm.native import kernels

ADASUM_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@torch.inference_mode()
def adasum_allreduce(comm: Communicator, tensors: Tensors, label: str = "") -> None:
    """A blocking collective, in place. Each rank combines one shard of every tensor, on the CPU."""
    if comm.size == 1:
        return
    ranks = range(comm.size)
    flats = [tensor.contiguous().view(-1).cpu() for tensor in tensors]
    shards = [flat.tensor_split(comm.size) for flat in flats]
    by_owner = [[parts[rank] for parts in shards] for rank in ranks]
    matrices = [shard.new_empty(comm.size, len(shard)) for shard in by_owner[comm.rank]]
    rows = [[matrix[rank] for matrix in matrices] for rank in ranks]

    comm.alltoall(rows, by_owner, label)
    kernels().adasum(matrices, comm.size, lambda sums: allgather_bytes(comm, sums, label))
    comm.allgather(by_owner, rows[0], label)
    for tensor, flat in zip(tensors, flats, strict=True):
        if flat.data_ptr() != tensor.data_ptr():
            tensor.copy_(flat.view(tensor.shape))
