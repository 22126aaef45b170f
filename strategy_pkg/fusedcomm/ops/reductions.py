"""The named ops that do arithmetic."""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedcomm.comm import Communicator, Op
from fusedcomm.comm.adasum import ADASUM_DTYPES
from fusedcomm.comm.memory import HOST
from fusedcomm.ops.request import DTYPE_NAMES, Collective, Description, Request

# From here on, copying an input to its output costs more than a second collective.
_LEAST_UNCOPIED_BYTES = 2**20


class ReduceOp(enum.Enum):
    Average = "average"
    Sum = "sum"
    Adasum = "adasum"
    Min = "min"
    Max = "max"
    Product = "product"


Average, Sum, Adasum, Min, Max, Product = ReduceOp


def op_name(op: ReduceOp) -> Op:
    if not isinstance(op, ReduceOp):
        names = ", ".join(f"fusedcomm.{known.name}" for known in ReduceOp)
        raise ValueError(f"op must be one of {names}, not {op!r}")
    return op.value


@dataclass
class Reduction(Collective):
    op: Op
    prescale_factor: float = 1.0
    postscale_factor: float = 1.0

    def fusion_key(self, request: Request) -> Hashable:
        return self.kind, self.op

    def finish(self, outputs: list[Tensor]) -> None:
        if self.postscale_factor != 1:
            for output in outputs:
                scale_(output, self.postscale_factor)

    def _check(self, tensor: Tensor) -> None:
        dtype = tensor.dtype
        if dtype in ADASUM_DTYPES:
            return
        if self.op == "adasum":
            raise ValueError(
                f"Adasum takes float16, bfloat16, float32 or float64, not {DTYPE_NAMES[dtype]}"
            )
        if dtype.is_floating_point or (dtype.is_complex and self.op in ("min", "max")):
            raise ValueError(f"op {self.op} is not defined for {DTYPE_NAMES[dtype]}")


@dataclass
class AllReduce(Reduction):
    """A request's extent says whether its outputs are still to be filled from its inputs."""

    kind = "allreduce"

    def prepare(self, comm: Communicator, tensors: list[Tensor], in_place: bool) -> Request:
        for tensor in tensors:
            self._check(tensor)
        if not in_place and self._can_go_uncopied(tensors):
            return Request(self, tensors, [torch.empty_like(t) for t in tensors], True)
        outputs = tensors if in_place else [tensor.clone() for tensor in tensors]
        if self.prescale_factor != 1:
            for output in outputs:
                scale_(output, self.prescale_factor)
        return Request(self, outputs, outputs, False)

    def stand_in(self, descriptions: Sequence[Description]) -> Request:
        tensors = [_neutral(self.op, description) for description in descriptions]
        return Request(self, tensors, tensors, False)

    def fusion_key(self, request: Request) -> Hashable:
        return self.kind, self.op, all(request.extents)

    def transfer(self, comm: Communicator, requests: Sequence[Request], label: str) -> None:
        outputs = [output for request in requests for output in request.outputs]
        if all(requests[0].extents):
            inputs = _by_rank(comm, [t.view(-1) for request in requests for t in request.inputs])
            shards = _by_rank(comm, [output.view(-1) for output in outputs])
            comm.reduce_scatter(shards[comm.rank], inputs, self.op, label)
            comm.allgather(shards, shards[comm.rank], label)
            return
        for request in requests:
            if request.extent:
                with torch.inference_mode():
                    for output, tensor in zip(request.outputs, request.inputs, strict=True):
                        output.copy_(tensor)
        comm.allreduce(outputs, self.op, label)

    def _can_go_uncopied(self, tensors: list[Tensor]) -> bool:
        return (
            sum(tensor.nbytes for tensor in tensors) >= _LEAST_UNCOPIED_BYTES
            and self.op != "adasum"
            and self.prescale_factor == 1
            and all(tensor.device == HOST and tensor.is_contiguous() for tensor in tensors)
        )


@dataclass
class ReduceScatter(Reduction):
    """If the rows do not divide evenly, the first ranks get one more."""

    kind = "reducescatter"

    def prepare(self, comm: Communicator, tensors: list[Tensor], in_place: bool) -> Request:
        if self.op not in ("sum", "average"):
            raise ValueError(f"op must be Sum or Average, not {self.op}")
        for tensor in tensors:
            self._check(tensor)
            if tensor.dim() == 0:
                raise ValueError("a scalar has no rows to scatter")
        if self.prescale_factor != 1:
            tensors = [scale_(tensor.clone(), self.prescale_factor) for tensor in tensors]
        mine = _by_rank(comm, tensors)[comm.rank]
        return Request(self, tensors, [part.new_empty(part.shape) for part in mine])

    def transfer(self, comm: Communicator, requests: Sequence[Request], label: str) -> None:
        inputs = _by_rank(comm, [tensor for request in requests for tensor in request.inputs])
        outputs = [output for request in requests for output in request.outputs]
        comm.reduce_scatter(outputs, inputs, self.op, label)


def scale_(tensor: Tensor, factor: float) -> Tensor:
    """Integers are scaled in float64, and rounded toward zero."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.mul_(factor)
    return tensor.copy_(tensor.double() * factor)


def _by_rank(comm: Communicator, tensors: list[Tensor]) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.tensor_split(comm.size) for tensor in tensors), strict=True))


def _neutral(op: Op, description: Description) -> Tensor:
    """What changes no result, except that an average still counts it."""
    name, shape, device = description
    dtype = getattr(torch, name)
    value: float = op == "product"
    if op in ("min", "max"):
        if dtype == torch.bool:
            least, most = 0.0, 1.0
        elif dtype.is_floating_point:
            least, most = -torch.inf, torch.inf
        else:
            least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        value = most if op == "min" else least
    return torch.full([size or 0 for size in shape], value, dtype=dtype, device=device)
