"""The Trainer's strategy. It connects Lightning's hooks to our parts, and decides nothing.

Lightning comes as two packages, each with its own DDPStrategy. `unified.py` and `standalone.py`
put the class below on top of each, so that neither package imports the other.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from fusedcomm.backend.world import confirm_results, world_communicator
from fusedcomm.comm import Communicator
from fusedcomm.lightning.arguments import sort_arguments
from fusedcomm.lightning.checkpoint import files
from fusedcomm.lightning.checkpoint.writer import Writer
from fusedcomm.lightning.explain.timing import Timing
from fusedcomm.lightning.metrics import MetricSync
from fusedcomm.lightning.mixins import overriding
from fusedcomm.lightning.private.going_on import Beginning
from fusedcomm.lightning.private.good_checkpoints import Guard
from fusedcomm.lightning.private.install import Launching, extend_trainer
from fusedcomm.lightning.private.progress import TrainerLoops
from fusedcomm.lightning.ranks import place
from fusedcomm.lightning.rescue.identity import Identity
from fusedcomm.lightning.rescue.rescue import Rescue, folder_of
from fusedcomm.lightning.rescue.survival import Survival
from fusedcomm.lightning.resume.recording import add_record
from fusedcomm.lightning.resume.run import Run
from fusedcomm.lightning.resume.step_watch import StepWatch
from fusedcomm.lightning.start import join_world
from fusedcomm.lightning.state import bits
from fusedcomm.lightning.steps import Steps
from fusedcomm.options import Options
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.step.sharding import ShardedStep

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object


class Strategy(Launching, DDPStrategy):
    identity: Identity | None = None  # of the fit that is being launched, if it is to be rescued
    survival: Survival | None = None  # these two exist during a fit under min_ranks
    beginning: Beginning | None = None
    configures = False  # whether the optimizers are being made, for a run that may host ranks

    def __init__(
        self,
        *,
        op: str | None = Options.op,
        fusion_threshold_mb: float | None = Options.fusion_threshold_mb,
        compression: str | None = None,
        timeout: float | timedelta | None = Options.timeout,
        shard_optimizer: bool | None = Options.shard_optimizer,
        shard_gradients: bool | None = Options.shard_gradients,
        fuse_optimizer: bool | None = Options.fuse_optimizer,
        loss_weight_key: str | None = None,
        keep_global_batch: bool | None = Options.keep_global_batch,
        logical_ranks: int | None = None,
        split_batches: bool | None = None,
        async_checkpoint: bool | None = Options.async_checkpoint,
        exact_eval: bool | None = Options.exact_eval,
        broadcast_buffers: bool | None = Options.broadcast_buffers,
        forward_sync_buffers: bool | None = None,
        rescue: str | PathLike[str] | None = None,
        min_ranks: int | None = None,
        nonfinite: str | None = Options.nonfinite,
        timeline: str | None = None,
        log_timing: bool | None = Options.log_timing,
        start_method: str | None = Options.start_method,
        process_group_backend: str | None = Options.process_group_backend,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_state: Any = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        # DDP's own, which LightningCLI accepts only if they are named here.
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool | None = False,
        gradient_as_bucket_view: bool | None = False,
        static_graph: bool | None = False,
        batched_grad_copy: bool | None = False,
        **ddp_arguments: Any,
    ) -> None:
        """Data-parallel training on fusedcomm's collectives. None stands for an option's default.

        Args:
            op: "average" or "sum" of the gradients, or "adasum" of the updates.
            fusion_threshold_mb: The most MiB of gradients in one bucket.
            compression: "fp16" or "bf16" sends float32 and float64 gradients as halves.
            timeout: The longest wait for another rank, in seconds or as H:MM:SS.
            shard_optimizer: Each rank holds and updates a shard of the optimizer.
            shard_gradients: The same, and each rank receives only its shard of the gradients.
            fuse_optimizer: Lets a fused kernel update a plain SGD, Adam, AdamW or Adagrad.
            loss_weight_key: The key under which training_step returns its loss's weight.
            keep_global_batch: Keeps a checkpoint's logical ranks on another number of devices.
            logical_ranks: Runs the program as if on so many ranks, on the devices at hand.
            split_batches: Cuts batches for an even load, or never; by default, for idle devices.
            async_checkpoint: Writes checkpoints in the background.
            exact_eval: Gives no rank any padding in validation, test and predict.
            broadcast_buffers: Rank 0's buffers replace the others' before a forward pass.
            forward_sync_buffers: Replaces broadcast_buffers, but always synchronises at the start.
            rescue: A folder to which a recent snapshot is written when the fit fails.
            min_ranks: After a death, the survivors go on in place if so many are left.
            nonfinite: On a NaN or infinite gradient, "warn", "skip" the step, or "raise".
            timeline: A file for a Chrome trace of the fit.
            log_timing: Logs the time in data, compute and waiting, and the slowest rank.
            start_method: "popen", "spawn", "fork" or "forkserver".
            process_group_backend: The backend of your own torch.distributed calls, and of hooks.
            ddp_comm_hook: A communication hook of DDP, or its dotted name.
            ddp_comm_state: The hook's first argument.
            ddp_comm_wrapper: A function that wraps the hook, or its dotted name.
            model_averaging_period: The steps between two averages under post-local SGD.
            bucket_cap_mb: DDP's name for fusion_threshold_mb.
            find_unused_parameters: Has no effect, since unused parameters are always allowed.
            gradient_as_bucket_view: Has no effect, since gradients are views where that is safe.
            static_graph: Has no effect, since the reducer needs no such hint.
            batched_grad_copy: Has no effect, since the reducer needs no such hint.
        """
        given = {
            k: v for k, v in locals().items() if k not in ("self", "ddp_arguments", "__class__")
        }
        ddp_arguments.pop("_target_", None)  # of Hydra's node, passed on as a whole
        self.options, base = sort_arguments(given | ddp_arguments)
        super().__init__(**base)
        self.metric_sync = MetricSync()
        self.writer = Writer(self.options.timeout.total_seconds())
        # These four exist during fit. The run outlasts it, for a checkpoint saved afterwards.
        self.parallel: DataParallel | None = None
        self.steps: Steps | None = None
        self.timing: Timing | None = None
        self.rescue: Rescue | None = None
        self.run: Run | None = None
        self.guard: Guard | None = None  # which outlasts the fit too
        self._watches: list[StepWatch] = []
        self._common_path: str | None = None
        self._reader = 0

    @property
    def comm(self) -> Communicator:
        return world_communicator()

    @property
    def trainer(self) -> "Trainer":
        assert self.lightning_module is not None
        trainer: Trainer = self.lightning_module.trainer
        return trainer

    @property
    @override
    def global_rank(self) -> int:
        return super().global_rank if (at := place.ask()) is None else at.rank

    @property
    @override
    def world_size(self) -> int:
        if (at := place.ask()) is not None:
            return at.size
        return self._logical_size() if self.configures else super().world_size

    def _logical_size(self) -> int:
        """For a rate or a schedule that `configure_optimizers` scales. The loaders settle it."""
        assert self.run is not None
        self.trainer.fit_loop.setup_data()
        return self.run.ranks.size

    @property
    @override
    def is_global_zero(self) -> bool:
        """Asking this shards no data."""
        return (super().global_rank if (at := place.current()) is None else at.rank) == 0

    def join(self) -> None:
        """A collective, which makes the default group unless there is one."""
        super().setup_environment()

    @override
    def setup_environment(self) -> None:
        self.join()
        comm = join_world(self.options, self.world_size, self.root_device)
        self.start_watch(comm)
        if (trainer := self.attached_trainer()) is not None:
            extend_trainer(trainer)
            if trainer.state.fn == "fit":
                self.run = Run(trainer, comm, self.options, TrainerLoops(trainer))
                self.run.compare_streams()
                if (folder := folder_of(trainer)) is not None:
                    self.rescue = Rescue(self.run, folder, self.identity, self.survival)

    @override
    def configure_ddp(self) -> None:
        assert self.lightning_module is not None and self.run is not None
        self.run.ordered = bits.are_wanted() and not self.run.disorder()
        self.parallel = DataParallel(
            self.comm, self.lightning_module, self.options, self.run.ordered
        )
        scaled = getattr(self.precision_plugin, "scaler", None) is not None
        self.steps = Steps(self.parallel, self.lightning_module.automatic_optimization, scaled)
        self.timing = Timing(self.comm, self.options)
        self.guard = Guard(self.trainer)
        # There is no wrapper, but programs call `trainer.model.no_sync()`.
        if not hasattr(self.lightning_module, "no_sync"):
            vars(self.lightning_module)["no_sync"] = partial(_no_sync, self.lightning_module)

    @override
    def setup_optimizers(self, trainer: "Trainer") -> None:
        with overriding(self, configures=getattr(trainer, "may_host_ranks", False)):
            super().setup_optimizers(trainer)
        if self.parallel is None or self.run is None:
            return
        for optimizer in self.optimizers if self.run.guarded else ():
            if isinstance(optimizer, Optimizer) and not StepWatch.of(optimizer):
                self._watches.append(StepWatch(self.run))
                self._watches[-1].attach(optimizer)
        self.parallel.adopt(self.optimizers)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        if self.steps is None or self.run is None:
            return step()
        self.run.position.batch_computes()
        self.steps.gradients.before_forward(self.run, self.steps.weight)
        step = partial(self.run.training_step, step)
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
        if self.steps is None or self.run is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        closure = partial(self.steps.reduced_closure, optimizer, closure)
        with self.steps.stepping(optimizer), self.run.stepping():
            output = super().optimizer_step(optimizer, closure, *args, **kwargs)
        self.run.optimizer_stepped(optimizer)
        return output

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

    @contextmanager
    def together(self, path: Any, reader: int = 0) -> Iterator[None]:
        """Says that all ranks are about to save this path, or to load it from the `reader`'s disk.

        Otherwise `save_checkpoint` and `load_checkpoint` do not communicate, as under DDP.
        """
        previous, self._common_path = (
            self._common_path,
            str(path) if dist.is_initialized() else None,
        )
        self._reader = reader
        try:
            yield
        finally:
            self._common_path = previous

    def add_record(self, checkpoint: dict[str, Any], together: bool) -> None:
        """Unless it is about to be added by all ranks together."""
        run = self.run
        wanted = run and run.module is self.lightning_module and "optimizer_states" in checkpoint
        if run and wanted and dist.is_initialized() and (together or self._common_path is None):
            add_record(run, checkpoint, together)

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        def write(contents: dict[str, Any]) -> None:
            files.write(self.checkpoint_io, contents, filepath, storage_options)

        def save() -> None:
            confirm_results()
            if self.guard is not None and not self.guard.lets_write(filepath):
                return
            if together and self.writer.in_background:
                self.writer.start(write, checkpoint, filepath)
            else:
                self.writer.wait()
                write(checkpoint)

        if together := str(filepath) == self._common_path:
            self.add_record(checkpoint, together=True)
            if self.writer.in_background:
                self.writer.confirm(self.comm)
            files.on_one_rank(self.comm, save, f"save the checkpoint {filepath}")
        elif self.is_global_zero:
            save()

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self.writer.once_durable("remove", filepath, partial(super().remove_checkpoint, filepath))

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        self.writer.wait()
        read = partial(super().load_checkpoint, checkpoint_path, weights_only)
        if str(checkpoint_path) == self._common_path:
            return files.load(self.comm, self.checkpoint_io, read, checkpoint_path, self._reader)
        return files.load_alone(self.global_rank, self.checkpoint_io, read, checkpoint_path)

    @override
    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        trainer = self.attached_trainer()
        with files.blaming(trainer and trainer.ckpt_path, "does not fit this model"):
            super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        trainer = self.attached_trainer()
        with files.blaming(trainer and trainer.ckpt_path, "does not fit this model's optimizers"):
            super().load_optimizer_state_dict(checkpoint)

    @override
    def teardown(self) -> None:
        for part in *self._watches, self.parallel, self.timing, self.guard:
            if part is not None:
                part.close()
        self.parallel = self.steps = self.timing = self.rescue = None
        self._watches = []
        own = getattr(self.lightning_module, "__dict__", {})
        if getattr(own.get("no_sync"), "func", None) is _no_sync:
            del own["no_sync"]
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        live = dict.fromkeys(["parallel", "steps", "timing", "rescue", "run", "_common_path"])
        live |= dict.fromkeys(["survival", "beginning"])
        live |= dict.fromkeys(["during_call", "watch", "guard"])
        return super().__getstate__() | live | {"_watches": []}


def _no_sync(module: Any) -> Any:
    return module.trainer.strategy.block_backward_sync()


def __getattr__(name: str) -> Any:
    if name != "FusedCommStrategy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("fusedcomm.lightning.unified").FusedCommStrategy
