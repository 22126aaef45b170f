"""The sum of sparse tensors, as an allgather of their entries."""

import torch
from torch import Tensor

from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.gather import allgather_rows


def sparse_sum(comm: Communicator, tensor: Tensor, label: str = "") -> Tensor:
    """A blocking collective over COO tensors. Returns a new, coalesced one."""
    tensor = tensor.detach().coalesce()
    label = f"{label} sparse {list(tensor.shape)}".strip()
    indices, values = allgather_rows(comm, [tensor.indices().t(), tensor.values()], label)
    total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)
    return total.coalesce()
