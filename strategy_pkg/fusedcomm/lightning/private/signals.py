"""A mixin for the connector that handles signals."""

import logging
import signal
from typing import Any

from lightning_utilities.core.rank_zero import rank_prefixed_message, rank_zero_info
from typing_extensions import override

from fusedcomm.comm.gather import as_tensor
from fusedcomm.lightning.private.names import Base

_TERMINATE, _REQUEUE, _INTERRUPT, _VALIDATE = 1, 2, 4, 8
_WRITE_FAILED = 128


class Signals(Base):
    """Lightning's handlers make collective calls, wherever in its step each rank happens to be.

    During a fit ours only take note, and all ranks act together between two batches.
    """

    noted = 0
    interrupted = False  # whether all ranks raise KeyboardInterrupt at the same place

    @override
    def register_signal_handlers(self) -> None:
        super().register_signal_handlers()
        self.noted, self.interrupted, run = 0, False, self.trainer.strategy.run
        saves = self.trainer.state.fn == "fit" and run.guarded
        if saves and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._register_signal(signal.SIGINT, self.on_interrupt)

    @override
    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        said = rank_prefixed_message(f"Received SIGTERM: {signum}", self.trainer.local_rank)
        logging.getLogger(type(self).__module__).info(said)
        launcher = self.trainer.strategy.launcher
        if not self.noted & _TERMINATE and launcher is not None:
            launcher.kill(signum)
        self.note(self.noted | _TERMINATE)
        self.received_sigterm |= self.trainer.state.fn != "fit"

    @override
    def _slurm_sigusr_handler_fn(self, signum: Any, frame: Any) -> None:
        if self.trainer.state.fn == "fit":
            self.note(self.noted | _REQUEUE)
        else:
            super()._slurm_sigusr_handler_fn(signum, frame)

    def on_interrupt(self, *_: Any) -> None:
        """Ctrl-C waits for the end of the batch, so that the checkpoint on exception is exact."""
        if self.noted & _INTERRUPT or not self.trainer.training:
            raise KeyboardInterrupt
        self.note(self.noted | _INTERRUPT)
        rank_zero_info("\nStopping after this batch. Press Ctrl-C again to stop at once.")

    def note(self, signals: int) -> None:
        self.noted = signals
        if (parallel := self.trainer.strategy.parallel) and parallel.reducer is not None:
            parallel.reducer.spare_bits = signals

    def act_together(self, after_batch: bool = False, validates: bool | None = None) -> bool:
        """A collective. Lightning raises for SIGTERM afterwards. Returns if rank 0 `validates`."""
        strategy = self.trainer.strategy
        comm, reducer = strategy.comm, strategy.parallel.reducer
        if strategy.writer.failed:
            self.note(self.noted | _WRITE_FAILED)
        if after_batch and validates is None and comm.spans_hosts and reducer is not None:
            heard = reducer.heard_bits  # which came with the gradients, and so cost no trip
        else:
            bits = bytearray([self.noted | _VALIDATE * bool(validates and comm.rank == 0)])
            comm.allreduce([as_tensor(bits)], "bor", "the end of a batch")
            heard = bits[0]
        if heard & _WRITE_FAILED:
            self.note(self.noted & ~_WRITE_FAILED)
            strategy.writer.confirm(comm)
        if heard & _REQUEUE:
            self.note(self.noted & ~_REQUEUE)
            if reducer is not None:
                reducer.heard_bits = 0
            with strategy.writer.mode(in_background=False):  # the requeue ends this process
                super()._slurm_sigusr_handler_fn(signal.SIGUSR1, None)
        self.received_sigterm |= bool(heard & _TERMINATE)
        if heard & _INTERRUPT:
            self.interrupted = True
            raise KeyboardInterrupt
        return bool(heard & _VALIDATE)
