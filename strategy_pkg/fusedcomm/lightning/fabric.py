"""The strategy of `lightning.fabric`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from fusedcomm.backend.world import world_communicator
from fusedcomm.lightning.arguments import sort_arguments
from fusedcomm.lightning.private.install import enable_no_backward_sync
from fusedcomm.lightning.start import join_world
from fusedcomm.training.adasum import agree_on_overflow
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.sharding import ShardedStep


class Replicated(nn.Module):
    """As with DDP's wrapper, the latest forward pass decides whether backward reduces."""

    def __init__(self, parallel: DataParallel) -> None:
        super().__init__()
        self.module, self.parallel = parallel.module, parallel
        self._syncs = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._arm()
        return self.module(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _arm(self) -> None:
        self.parallel.before_forward(self._syncs and torch.is_grad_enabled())
        if self.parallel.reducer is not None and torch.is_grad_enabled():
            self.parallel.reducer.active = self._syncs

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        previous, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = previous


class FusedCommStrategy(DDPStrategy):
    """Takes the Trainer strategy's options, except those that concern the Trainer's loops."""

    def __init__(self, **arguments: Any) -> None:
        self.options, base = sort_arguments(arguments)
        for name in "exact_eval", "timeline", "log_timing":
            if getattr(self.options, name):
                raise ValueError(f"The option {name} needs the Trainer's loops; Fabric has none.")
        super().__init__(**base)
        enable_no_backward_sync(self)
        self._replicas: list[DataParallel] = []

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        join_world(self.options, self.world_size, self.root_device)

    @override
    def setup_module(self, module: nn.Module) -> Any:
        parallel = DataParallel(world_communicator(), module, self.options)
        if parallel.reducer is not None:
            parallel.reducer.warn_if_not_finite = not self._scaled
        self._replicas.append(parallel)
        return Replicated(parallel)

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if not self._replicas:
            raise RuntimeError("With fusedcomm, set up the module before or with its optimizer.")
        self._replicas[-1].adopt([optimizer])
        return optimizer

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if self.options.op == "adasum" and self._scaled:
            agree_on_overflow(world_communicator(), optimizer)
        first = optimizer.param_groups[0]["params"][0]
        for parallel in self._replicas:
            if parallel.holds(first):
                parallel.settle()
        return super().optimizer_step(optimizer, **kwargs)

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        sharded = ShardedStep.of(optimizer)
        if sharded is None:
            return super().get_optimizer_state(optimizer)
        return sharded.full_state_dict()

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    @override
    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        super().load_module_state_dict(_unwrapped(module), state_dict, strict)

    @property
    def _scaled(self) -> bool:
        return getattr(self.precision, "scaler", None) is not None


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Replicated) else module
