"""One module replicated over the ranks: what DistributedDataParallel does, without a wrapper."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedcomm.comm import Communicator
from fusedcomm.options import Options
from fusedcomm.training.adasum import AdasumStep
from fusedcomm.training.reducer import Reducer
from fusedcomm.training.replica import (
    Buffers,
    check_replicas,
    replicated_parameters,
    sparse_parameters,
)
from fusedcomm.training.routes import Route
from fusedcomm.training.sharding import ShardedStep
from fusedcomm.training.state import broadcast_optimizer
from fusedcomm.training.step import Kind


class DataParallel:
    """Under Adasum there is no reducer: gradients stay local, and the optimizers' updates combine.

    All methods but `holds`, `reducing` and `close` are collectives.
    """

    def __init__(self, comm: Communicator, module: nn.Module, options: Options) -> None:
        self.comm, self.module, self._options = comm, module, options
        self._known: dict[Tensor, object] = {}
        self._kinds: list[Kind] = []  # of step, which end with this object
        self.reducer: Reducer | None = None
        if options.op != "adasum":
            self.reducer = Reducer(Route(comm, comm.new_channel(), options))
        self.follow_module()
        self._buffers.broadcast(comm)
        self._buffers_stale = False

    def follow_module(self) -> None:
        """Takes in parameters that were added, replaced, cast or moved since the last call."""
        self._buffers = Buffers(self.module)
        named = replicated_parameters(self.module)
        present: dict[Tensor, object] = {p: (p.dtype, p.device, p.shape) for p in named.values()}
        changed = [p for p, form in present.items() if self._known.get(p) != form]
        if changed:
            self.comm.broadcast(changed, 0, "the module's parameters")
        if self.reducer is not None and (
            changed or not present or len(present) != len(self._known)
        ):
            self.reducer.track(named, sparse_parameters(self.module), type(self.module).__name__)
        self._known = present

    def holds(self, parameter: Tensor) -> bool:
        return parameter in self._known

    def adopt(self, optimizers: Iterable[Optimizer]) -> None:
        """Starts each optimizer from rank 0's state."""
        for optimizer in optimizers:
            broadcast_optimizer(self.comm, optimizer)
            if self._options.shard_optimizer and ShardedStep.of(optimizer) is None:
                ShardedStep(self.comm, optimizer, self.holds, sparse_parameters(self.module))
            if self._options.op == "adasum" and AdasumStep.of(optimizer) is None:
                self._kinds.append(AdasumStep(self.comm, optimizer, self._options.compression))

    def before_forward(self, reduces: bool) -> None:
        """As in DDP, rank 0's buffers win at the first forward pass after one that reduced."""
        if self._buffers_stale and self._options.broadcast_buffers:
            self._buffers.broadcast(self.comm)
        self._buffers_stale = reduces
        if self.reducer is not None:
            self.reducer.route.order.skip()

    def reducing(self, active: bool) -> AbstractContextManager[None]:
        return nullcontext() if self.reducer is None else self.reducer.reducing(active)

    def settle(self) -> None:
        """Reduces whatever any rank has left, however many backward passes each of them ran."""
        while self.reducer is not None and self.reducer.settle():
            pass

    def combine_loss(self, loss: Tensor, contributes: bool) -> Tensor:
        """The loss whose gradient the ranks now hold, for optimizers that steer by its value."""
        pair = torch.tensor([float(loss), 1.0] if contributes else [0.0, 0.0], dtype=torch.float64)
        self.comm.allreduce([pair], "sum", "the loss for a line search")
        return (pair[0] if self._options.op == "sum" else pair[0] / pair[1].clamp(min=1)).to(loss)

    def check(self) -> None:
        check_replicas(self.comm, replicated_parameters(self.module))

    def close(self) -> None:
        if self.reducer is not None:
            self.reducer.close()
            self.reducer.route.channel.close()
        while self._kinds:
            self._kinds.pop().close()
