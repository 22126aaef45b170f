"""Connects the Trainer's strategy hooks to our parts, for either of Lightning's packages."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import Communicator
from fusedcomm.lightning.arguments import sort_arguments
from fusedcomm.lightning.metrics import MetricSync
from fusedcomm.lightning.private.install import extend_trainer, restore_trainer
from fusedcomm.lightning.resume import files
from fusedcomm.lightning.resume.run import Run
from fusedcomm.lightning.start import join_world
from fusedcomm.lightning.steps import Steps
from fusedcomm.lightning.timing import Timing
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.sharding import ShardedStep

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object


class TrainerWiring(DDPStrategy):
    def __init__(
        self,
        *,
        op: str | None = None,
        fusion_threshold_mb: float | None = None,
        compression: str | None = None,
        timeout: float | timedelta | None = None,
        shard_optimizer: bool | None = None,
        keep_global_batch: bool | None = None,
        exact_eval: bool | None = None,
        broadcast_buffers: bool | None = None,
        timeline: str | None = None,
        log_timing: bool | None = None,
        start_method: str | None = None,
        **ddp_arguments: Any,
    ) -> None:
        self.options, base = sort_arguments(
            dict(
                op=op,
                fusion_threshold_mb=fusion_threshold_mb,
                compression=compression,
                timeout=timeout,
                shard_optimizer=shard_optimizer,
                keep_global_batch=keep_global_batch,
                exact_eval=exact_eval,
                broadcast_buffers=broadcast_buffers,
                timeline=timeline,
                log_timing=log_timing,
                start_method=start_method,
                **ddp_arguments,
            )
        )
        super().__init__(**base)
        self.metric_sync = MetricSync()
        # These three exist during fit. The run outlasts it, for a checkpoint saved afterwards.
        self.parallel: DataParallel | None = None
        self.steps: Steps | None = None
        self.timing: Timing | None = None
        self.run: Run | None = None

    @property
    def comm(self) -> Communicator:
        return world_communicator()

    @property
    def trainer(self) -> "Trainer":
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        comm = join_world(self.options, self.world_size, self.root_device)
        if self.trainer.state.fn == "fit":
            self.run = Run(self.trainer, comm, self.options)
        extend_trainer(self.trainer)

    @override
    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        self.parallel = DataParallel(self.comm, self.lightning_module, self.options)
        scaled = getattr(self.precision_plugin, "scaler", None) is not None
        self.steps = Steps(self.parallel, self.lightning_module.automatic_optimization, scaled)
        self.timing = Timing(self.comm, self.options)

    @override
    def setup_optimizers(self, trainer: "Trainer") -> None:
        super().setup_optimizers(trainer)
        if self.parallel is not None:
            self.parallel.adopt(self.optimizers)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.steps is not None
        step = partial(super().training_step, *args, **kwargs)
        return self.steps.forward(step, self.optimizers, self.root_device)

    @override
    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        backward = super().backward
        if self.steps is None or not self.trainer.training:
            return backward(closure_loss, *args, **kwargs)
        return self.steps.backward(closure_loss, lambda loss: backward(loss, *args, **kwargs))

    @override
    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext() if self.steps is None else self.steps.without_sync()

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self.steps is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        closure = partial(self.steps.reduced_closure, optimizer, closure)
        with self.steps.stepping(optimizer):
            return super().optimizer_step(optimizer, closure, *args, **kwargs)

    @override
    def on_validation_start(self) -> None:
        if self.parallel is not None:
            self.parallel.before_forward(reduces=False)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, Tensor) and group is None and dist.is_initialized():
            reduced = self.metric_sync.reduce(self.comm, tensor, reduce_op)
            if reduced is not None:
                return reduced
        return super().reduce(tensor, group, reduce_op)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        sharded = ShardedStep.of(getattr(optimizer, "optimizer", optimizer))
        return super().optimizer_state(optimizer) if sharded is None else sharded.full_state_dict()

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self.run is not None and dist.is_initialized() and "optimizer_states" in checkpoint:
            self.run.add_to(checkpoint)
        comm = self.comm if dist.is_initialized() else None
        files.save(comm, self.checkpoint_io, checkpoint, filepath, storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        read = partial(super().load_checkpoint, checkpoint_path, weights_only)
        return files.load(self.comm, read, checkpoint_path) if dist.is_initialized() else read()

    @override
    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        with files.blaming(self.trainer.ckpt_path, "does not fit this model"):
            super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        with files.blaming(self.trainer.ckpt_path, "does not fit this model's optimizers"):
            super().load_optimizer_state_dict(files.for_rank(checkpoint, self.comm))

    @override
    def teardown(self) -> None:
        for part in self.parallel, self.timing:
            if part is not None:
                part.close()
        self.parallel = self.steps = self.timing = None
        super().teardown()
        restore_trainer(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(["parallel", "steps", "timing", "run"])
