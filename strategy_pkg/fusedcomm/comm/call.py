"""A call, as a value."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from fusedcomm.comm.tree import Order

Kind = Literal[
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "barrier",
    "send",
    "recv",
]
Op = Literal["sum", "average", "product", "min", "max", "band", "bor", "bxor", "adasum"]
Tensors = Sequence[Tensor]
# A call's outputs or inputs, as torch.distributed passes them. A pair is a tensor and its splits.
Side = Tensor | list[Tensor] | tuple[Tensor, Sequence[int] | None] | None
MESSAGES = ("send", "recv")


class Algorithms(Protocol):
    def allreduce(self, tensors: Tensors, op: Op) -> None: ...
    def broadcast(self, tensors: Tensors, root: int) -> None: ...
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors) -> None: ...
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], op: Op) -> None: ...
    def alltoall(self, outputs: Sequence[Tensors], inputs: Sequence[Tensors]) -> None: ...


class Call(NamedTuple):
    """One rank's side of a call. The core reads the fields by position, in csrc/bindings/call.h.

    Each side has no list of tensors, one, or one for each rank. What is written is in `outputs`,
    also if it is read first.
    """

    kind: Kind
    outputs: Sequence[Tensors] = ()
    inputs: Sequence[Tensors] = ()
    label: str = ""
    op: Op | None = None
    root: int | None = None  # or a message's peer, where None is any other rank
    tag: int = 0
    # With a ballot the ranks only compare the call, whose tensors may be on any device. The ballot
    # becomes the maximum of all ranks' ballots.
    ballot: Tensor | None = None
    order: Order | None = None  # of a sum between hosts, which follows that; see ordered_sum.py

    def tensors(self) -> list[Tensor]:
        return [tensor for part in (*self.inputs, *self.outputs) for tensor in part]

    def compared(self, ballot: Tensor) -> "Call":
        return Call(*self[:7], ballot)

    def peers(self, rank: int, size: int) -> list[int]:
        """The ranks that may be at a message's other end."""
        return [r for r in range(size) if r != rank] if self.root is None else [self.root]

    def mapped(self, substitute: Callable[[Tensor, bool], Tensor]) -> "Call":
        """The same call on other tensors. `substitute` is also told whether one is written."""
        outputs = [[substitute(tensor, True) for tensor in part] for part in self.outputs]
        inputs = [[substitute(tensor, False) for tensor in part] for part in self.inputs]
        return Call(self.kind, outputs, inputs, *self[3:])

    def dispatch(self, algorithms: Algorithms) -> None:
        """Moves the data, of which a barrier has none."""
        match self.kind:
            case "all_reduce":
                algorithms.allreduce(self.outputs[0], self.op or "sum")
            case "broadcast":
                algorithms.broadcast((self.inputs or self.outputs)[0], self.root or 0)
            case "all_gather":
                algorithms.allgather(self.outputs, self.inputs[0])
            case "reduce_scatter":
                algorithms.reduce_scatter(self.outputs[0], self.inputs, self.op or "sum")
            case "all_to_all":
                algorithms.alltoall(self.outputs, self.inputs)
