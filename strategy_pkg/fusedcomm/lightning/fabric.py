"""The strategy of `lightning.fabric`."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from fusedcomm.backend.world import confirm_results, world_communicator
from fusedcomm.lightning.arguments import sort_arguments
from fusedcomm.lightning.private.install import Launching, enable_no_backward_sync
from fusedcomm.lightning.start import join_world
from fusedcomm.options import Options
from fusedcomm.training.data_parallel import DataParallel, adopt
from fusedcomm.training.replica import sparse_parameters
from fusedcomm.training.step.adasum import agree_on_overflow
from fusedcomm.training.step.sharding import ShardedStep

_NEED_LOOPS = (
    "async_checkpoint",
    "exact_eval",
    "logical_ranks",
    "split_batches",
    "rescue",
    "min_ranks",
    "nonfinite",
    "timeline",
    "log_timing",
    "loss_weight_key",
    "model_averaging_period",
)
_INDICES_PER_MODULE = 2**32


class Replicated(nn.Module):
    """As with DDP's wrapper, backward reduces after a forward pass outside `no_sync`.

    Dropping it frees the buckets and takes the hooks off the module. A copy joins the other ranks'
    copies at its first forward pass in training.
    """

    def __init__(self, module: nn.Module, options: Options, scaled: bool) -> None:
        super().__init__()
        self.module, self._options, self._scaled, self._syncs = module, options, scaled, True
        self.parallel: DataParallel | None = self._replicate()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        with self.parallel.compiling_by_bucket() if self.parallel else nullcontext():
            output = self.module(*args, **kwargs)
        self._after_forward(output)
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        previous, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = previous

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parallel": None}

    def _replicate(self) -> DataParallel:
        parallel = DataParallel(world_communicator(), self.module, self._options)
        if parallel.reducer is not None:
            parallel.reducer.warn_if_not_finite = not self._scaled
            parallel.reducer.reduces_once = True
        weakref.finalize(self, parallel.close).atexit = False
        return parallel

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self) -> None:
        trains = torch.is_grad_enabled()
        if self.parallel is None:
            if not (trains and self.training and any(p.requires_grad for p in self.parameters())):
                return
            self.parallel = self._replicate()
        self.parallel.before_forward(self._syncs and trains)
        if self.parallel.reducer is not None and trains:
            self.parallel.reducer.active = self._syncs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, output: Any) -> None:
        """Several forward passes may come first, and each then have a backward pass."""
        reducer = self.parallel and self.parallel.reducer
        if not (reducer and self._syncs):
            return

        def activate(_: Tensor) -> None:
            reducer.active = True

        def watch(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor.register_hook(activate)
            return tensor

        apply_to_collection(output, Tensor, watch, allow_frozen=True)


class FusedCommStrategy(Launching, DDPStrategy):
    """Takes the Trainer strategy's options, except those that concern the Trainer's loops."""

    _waiting: list[weakref.ref[Optimizer]]  # for their modules to be set up

    def __init__(self, **arguments: Any) -> None:
        self.options, base = sort_arguments(arguments)
        for name in _NEED_LOOPS:
            if getattr(self.options, name) not in (False, getattr(Options, name)):
                raise ValueError(f"The option {name} needs the Trainer's loops; Fabric has none.")
        super().__init__(**base)
        enable_no_backward_sync(self)
        self._forget()

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        join_world(self.options, self.world_size, self.root_device)

    @override
    def setup_module(self, module: nn.Module) -> Any:
        replicated = Replicated(module, self.options, self._scaled)
        self._modules_set_up += 1
        self._replicas[self._modules_set_up] = replicated
        self._sparse.update(dict.fromkeys(sparse_parameters(module)))
        waiting, self._waiting = self._waiting, []
        for reference in waiting:
            if (optimizer := reference()) is not None:
                self.setup_optimizer(optimizer)
        return replicated

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """One that has no replicated parameter stays local, until its module is set up."""
        if self._replicas_of(optimizer):
            adopt(world_communicator(), optimizer, self.options, self._index_of, self._sparse)
        else:
            self._waiting.append(weakref.ref(optimizer))
        return optimizer

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        replicas = self._replicas_of(optimizer)
        for parallel in replicas:
            parallel.settle()
        if replicas and self.options.op == "adasum" and self._scaled:
            agree_on_overflow(world_communicator(), optimizer)
        return super().optimizer_step(optimizer, **kwargs)

    @override
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        confirm_results()
        super().save_checkpoint(*args, **kwargs)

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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_replicas", "_sparse", "_waiting"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    @property
    def _scaled(self) -> bool:
        return getattr(self.precision, "scaler", None) is not None

    def _forget(self) -> None:
        self._modules_set_up = 0
        self._replicas = weakref.WeakValueDictionary[int, Replicated]()
        self._sparse: Any = WeakIdKeyDictionary()
        self._waiting = []

    def _index_of(self, parameter: Tensor) -> int | None:
        """The latest wrapper counts, since the ranks may collect an earlier one at other times."""
        for number, replicated in reversed([*self._replicas.items()]):
            parallel = replicated.parallel
            if parallel and (index := parallel.index_of(parameter)) is not None:
                return number * _INDICES_PER_MODULE + index
        return None

    def _replicas_of(self, optimizer: Optimizer) -> list[DataParallel]:
        indices = (self._index_of(p) for group in optimizer.param_groups for p in group["params"])
        numbers = sorted({index // _INDICES_PER_MODULE for index in indices if index is not None})
        return [parallel for n in numbers if (parallel := self._replicas[n].parallel)]


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Replicated) else module
