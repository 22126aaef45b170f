"""Reduces the gradients that buckets cannot carry, straight from the local ones."""

import torch
from torch import Tensor

from fusedcomm.comm import Communicator, Op
from fusedcomm.comm.sparse import sparse_sum

# A parameter, this rank's gradient if it has one, and whether any rank's is sparse.
Share = tuple[Tensor, Tensor | None, bool]


def reduce_loose(comm: Communicator, shares: list[Share], op: Op, scale: float) -> None:
    """A blocking collective. Sets each parameter's `.grad` to the reduction times `scale`."""
    dense = []
    for parameter, gradient, sparse in shares:
        if sparse:
            total = sparse_sum(comm, _as_sparse(comm, parameter, gradient))
            parameter.grad = total * (scale / comm.size if op == "average" else scale)
        else:
            parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient
            dense.append(parameter.grad)
    if dense:
        comm.allreduce(dense, op, "loose gradients")
    if scale != 1:
        for gradient in dense:
            gradient.mul_(scale)


def _as_sparse(comm: Communicator, parameter: Tensor, gradient: Tensor | None) -> Tensor:
    mine = gradient.sparse_dim() if gradient is not None and gradient.is_sparse else 0
    agreed = torch.tensor(mine, device="cpu")
    comm.allreduce([agreed], "max", "sparse dimensions")
    dims = int(agreed)
    if gradient is not None:
        return gradient if mine == dims else gradient.to_dense().to_sparse(dims)
    indices = torch.empty(dims, 0, dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[dims:])
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
