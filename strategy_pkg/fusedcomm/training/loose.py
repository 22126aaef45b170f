"""Reduces the gradients that buckets cannot carry, straight from the local ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedcomm.comm.memory import HOST
from fusedcomm.training.buckets import Scale
from fusedcomm.training.routes import Route


class Loose(NamedTuple):
    parameter: Tensor
    gradient: Tensor | None  # this rank's
    sparse: bool  # on any rank


def reduce_loose(route: Route, gradients: list[Loose], scale: Scale) -> None:
    """A blocking collective. Sets each parameter's `.grad` to the reduction times `scale`."""
    dense = []
    for parameter, gradient, sparse in gradients:
        if sparse:
            parameter.grad = route.reduce_sparse(_as_sparse(route, parameter, gradient)) * scale
        else:
            parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient
            dense.append(parameter.grad)
    if dense:
        route.allreduce(dense, route.op, "loose gradients")
    if isinstance(scale, Tensor) or scale != 1:
        for gradient in dense:
            gradient.mul_(scale)


def _as_sparse(route: Route, parameter: Tensor, gradient: Tensor | None) -> Tensor:
    mine = gradient.sparse_dim() if gradient is not None and gradient.is_sparse else 0
    agreed = torch.tensor(mine, device=HOST)
    route.allreduce([agreed], "max", "sparse dimensions")
    dims = int(agreed)
    if gradient is not None:
        return gradient if mine == dims else gradient.to_dense().to_sparse(dims)
    indices = torch.empty(dims, 0, dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[dims:])
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
