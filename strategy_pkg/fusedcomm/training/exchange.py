"""What a DistributedOptimizer does between backward and its step, as named ops."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusedcomm.comm import Op
from fusedcomm.ops.calls import Call, Handle
from fusedcomm.ops.compression import Cast, Compression, Compressor
from fusedcomm.ops.convention import Convention
from fusedcomm.ops.reductions import AllReduce
from fusedcomm.ops.team import Team
from fusedcomm.training.adasum import AdasumStep, overflowed, spoil_gradients


@dataclass
class Settings:
    op: Op
    names: dict[Tensor, str]
    compression: Compressor
    backward_passes_per_step: int
    predivide: float
    groups: int | list[list[Tensor]]
    sparse_as_dense: bool
    convention: Convention

    def split_compression(self) -> tuple[str | None, Compressor]:
        """The part that buckets do while they pack, and the part that is left to the op."""
        if isinstance(self.compression, Cast):
            return self.compression.option, Compression.none
        return None, self.compression


class Exchange:
    """This base class exchanges nothing."""

    in_flight = False  # whether backward has begun something that `synchronize` must end
    synchronized = False  # whether the present gradients have been through `synchronize`
    needed_by_step = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def synchronize(self) -> None:
        pass

    def synchronize_once(self) -> None:
        if not self.synchronized:
            self.synchronize()

    def close(self) -> None:
        pass


class TeamExchange(Exchange):
    def __init__(self, settings: Settings, team: Team, optimizer: Optimizer) -> None:
        super().__init__(settings)
        self._engine = team.engine
        self._name = f"optimizer {next(team.optimizer_numbers)}"
        # Weak, so that dropping the optimizer takes its hooks off the parameters.
        self._optimizer: Optimizer = weakref.proxy(optimizer)

    def _start(
        self,
        what: str,
        tensors: Sequence[Tensor],
        op: Op,
        compression: Compressor = Compression.none,
    ) -> Handle:
        call = Call(self._engine, AllReduce(op), f"{self._name}: {what}", compression)
        return Handle(call, tensors, self.settings.convention, in_place=True)


class UpdateExchange(TeamExchange):
    """Adasum. Gradients stay local, so synchronizing only agrees on whether they overflowed.

    No hook tells it of new gradients, so it never counts as synchronized.
    """

    def __init__(self, settings: Settings, team: Team, optimizer: Optimizer) -> None:
        super().__init__(settings, team, optimizer)
        in_buckets, self._compression = settings.split_compression()
        self._step = AdasumStep(team.comm, optimizer, in_buckets, self._combine)

    def synchronize(self) -> None:
        mine = overflowed(self._optimizer)
        anyone = torch.tensor(mine, device="cpu")
        self._start("the overflow check", [anyone], "max").result()
        if anyone and not mine:
            spoil_gradients(self._optimizer)

    def close(self) -> None:
        self._step.close()

    def _combine(self, updates: Sequence[Tensor]) -> None:
        self._start("the updates", updates, "adasum", self._compression).result()
