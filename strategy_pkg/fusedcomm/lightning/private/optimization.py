"""Mixins for the loops that run one training_step."""

from functools import partial
from typing import Any

from lightning_utilities.core.rank_zero import WarningCache
from torch import Tensor
from typing_extensions import override

from fusedcomm.lightning.private.names import Base
from fusedcomm.lightning.state import plain

_warnings = WarningCache()


class Optimization(Base):
    @override
    def run(self, *args: Any) -> Any:
        run = self.trainer.strategy.run
        output = self.output_of(super().run(*args))
        if (step := self.trainer._results.step) is not None:
            output = step.settle(output)
        # For an on_train_batch_end that only a resumed run gets to call.
        numbers = ((k, v) for k, v in output.items() if plain.is_scalar(v) or _is_number(v))
        run.outputs = {k: v.detach() if isinstance(v, Tensor) else v for k, v in numbers}
        return output

    def output_of(self, output: dict[str, Any]) -> dict[str, Any]:
        return output


class AutomaticOptimization(Optimization):
    def output_of(self, output: dict[str, Any]) -> dict[str, Any]:
        if not self.trainer.strategy.steps.skipped:
            return output
        _warnings.warn(
            "`training_step` returned `None`. If this was on purpose, ignore this warning..."
        )
        return {}

    def accumulate(self, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        """Like `run`, for a turn that is not the device's last."""
        closure = self._make_closure(kwargs, optimizer, batch_idx)
        with self.trainer.strategy.block_backward_sync():
            closure()
        self.trainer.strategy.run.holds_gradients = True
        return self.output_of(closure.consume_result().asdict())

    @override
    def _make_backward_fn(self, optimizer: Any) -> Any:
        backward = super()._make_backward_fn(optimizer)

        def tell_and_run(loss: Tensor) -> None:
            self.trainer._signal_connector.tell_reducer()
            backward(loss)

        return backward and tell_and_run

    @override
    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Any) -> Any:
        run = self.trainer.strategy.run
        held, run.holds_gradients = run.holds_gradients, False
        zero_grad = super()._make_zero_grad_fn(batch_idx, optimizer)
        if zero_grad and not held and (weights := self.trainer.strategy.steps.weights):
            weights.pending = 0.0  # a hook may have cut the previous accumulation short
        if zero_grad and run.ranks.apart:
            return partial(self.trainer.fit_loop.epoch_loop.turns.zero_grad, optimizer, not held)
        return None if held else zero_grad


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
