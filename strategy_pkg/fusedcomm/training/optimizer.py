"""Ties an exchange to a torch optimizer.

The optimizer only changes its class, to one that adds a few methods. Its state, its hooks and the
schedulers that already refer to it stay as they are.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

from torch.optim import Optimizer

from fusedcomm.training.exchange import Exchange


class Distributed(Optimizer):
    _exchange: Exchange
    _local_class: type[Optimizer]
    _skipping = False
    _asked = False  # whether the user has called `synchronize` since the last step

    def synchronize(self) -> None:
        """Waits until `.grad` holds the ranks' combined gradients, as `step` otherwise does."""
        self._exchange.synchronize_once()
        self._asked = True

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._exchange.in_flight:
            raise self._exchange.settings.convention.misuse(
                "zero_grad() came between backward() and step(), while the gradients are on their "
                "way to the other ranks. To discard them, call optimizer.synchronize() first."
            )
        self._exchange.synchronized = self._asked = False
        super().zero_grad(*args, **kwargs)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside it, `step` takes the gradients as they are."""
        previous, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = previous

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes < 1 or self._exchange.in_flight:
            raise ValueError("backward_passes_per_step takes 1 or more, and only between steps.")
        self._exchange.settings.backward_passes_per_step = passes

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # `GradScaler.step` reads this before it looks for an overflow. It is the only moment at
        # which to make sure that all ranks will find the same.
        if not self._skipping:
            self._exchange.synchronize_once()
        return bool(vars(self).get("_step_supports_amp_scaling"))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is a local optimizer."""
        return object.__new__, (self._local_class,), self.__getstate__()


def distribute(optimizer: Optimizer, exchange: Exchange) -> Distributed:
    local: type = type(optimizer)
    optimizer.__class__ = _distributed_class(local)
    distributed = cast(Distributed, optimizer)
    distributed._exchange = exchange
    distributed.register_step_pre_hook(_before_step)
    distributed.register_step_post_hook(_after_step)
    weakref.finalize(distributed, exchange.close)
    return distributed


@cache
def _distributed_class(local: type) -> type[Distributed]:
    return type(local.__name__, (Distributed, local), {"_local_class": local})


def _before_step(
    optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    exchange: Exchange = optimizer._exchange
    if optimizer._skipping or not exchange.needed_by_step:
        return None
    if len(args) > 1 and callable(args[1]):
        return (args[0], _then_synchronize(args[1], exchange), *args[2:]), kwargs
    if kwargs.get("closure") is not None:
        return args, kwargs | {"closure": _then_synchronize(kwargs["closure"], exchange)}
    if optimizer._asked and exchange.synchronized and exchange.settings.convention.pedantic:
        warnings.warn(
            "optimizer.step() followed optimizer.synchronize() outside "
            "optimizer.skip_synchronize(). The gradients are not reduced a second time.",
            stacklevel=3,
        )
    exchange.synchronize_once()
    return None


def _after_step(optimizer: Any, *_: Any) -> None:
    optimizer._exchange.synchronized = optimizer._asked = False


def _then_synchronize(closure: Callable[[], Any], exchange: Exchange) -> Callable[[], Any]:
    def synchronized() -> Any:
        loss = closure()
        exchange.synchronize_once()
        return loss

    return synchronized
