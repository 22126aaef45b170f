"""Mixins for the Trainer's connectors."""

import signal
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from fusedcomm.lightning.exact_eval import ExactShare
from fusedcomm.lightning.mixins import lightning_module_of
from fusedcomm.lightning.resume.deal import whole_order
from fusedcomm.training.state import broadcast_object

Base: Any = object


class Checkpoints(Base):
    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        # Each rank has resolved "last" on its own disk, and only rank 0's answer counts.
        path = broadcast_object(self.trainer.strategy.comm, checkpoint_path, 0, "ckpt_path")
        super().resume_start(path, weights_only)

    def _restore_modules_and_callbacks(self, *args: Any, **kwargs: Any) -> None:
        # The Tuner also loads checkpoints, but not through here.
        super()._restore_modules_and_callbacks(*args, **kwargs)
        if self._loaded_checkpoint and self.trainer.state.fn == "fit":
            self.trainer.strategy.run.resume_from(self._loaded_checkpoint)
            self.trainer.fit_loop._combined_loader = None  # in case setup() has asked for it


class Loaders(Base):
    def _prepare_dataloader(self, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        strategy = self.trainer.strategy
        if mode == "train":
            return strategy.run.feed.add(super()._prepare_dataloader(dataloader, shuffle, mode))
        if strategy.options.exact_eval and isinstance(dataloader, DataLoader):
            sampler = dataloader.sampler
            own = (
                type(sampler) is DistributedSampler and sampler.num_replicas == strategy.world_size
            )
            if own or self._requires_distributed_sampler(dataloader):
                whole = whole_order(sampler) if own else self._user_sampler(dataloader)
                share = ExactShare(whole, strategy.global_rank, strategy.world_size)
                data = lightning_module_of(self.trainer, "utilities.data")
                return data._update_dataloader(dataloader, share, mode)
        return super()._prepare_dataloader(dataloader, shuffle, mode)

    @staticmethod
    def _user_sampler(dataloader: Any) -> Any:
        return getattr(dataloader.batch_sampler, "sampler", dataloader.sampler)


class Signals(Base):
    """Lightning's handlers make collective calls, wherever in its step each rank happens to be.

    During a fit ours only take note, and all ranks act together between two batches.
    """

    terminate = False
    requeue = False

    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        launcher = self.trainer.strategy.launcher
        if not self.terminate and launcher is not None:
            launcher.kill(signum)
        self.terminate = True
        self.received_sigterm = self.trainer.state.fn != "fit"

    def _slurm_sigusr_handler_fn(self, signum: Any, frame: Any) -> None:
        if self.trainer.state.fn == "fit":
            self.requeue = True
        else:
            super()._slurm_sigusr_handler_fn(signum, frame)

    def act_together(self) -> None:
        flags = torch.tensor([self.terminate, self.requeue], device="cpu")
        self.trainer.strategy.comm.allreduce([flags], "bor", "the start of the next batch")
        terminate, requeue = flags.tolist()
        if requeue:
            self.requeue = False
            super()._slurm_sigusr_handler_fn(signal.SIGUSR1, None)
        if terminate:
            self.terminate, self.received_sigterm = False, True
            raise lightning_module_of(self.trainer, "utilities.exceptions").SIGTERMException
