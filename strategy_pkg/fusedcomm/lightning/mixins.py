"""Changes the behaviour of one object, and of no other of its class."""

import importlib
from functools import cache
from typing import Any


@cache
def _subclass(base: Any, mixin: Any) -> type:
    # The name stays, because profilers and checkpoints record it.
    return type(
        base.__name__, (mixin, base), {"_extended_from": base, "__module__": base.__module__}
    )


def extend(target: Any, mixin: type) -> None:
    restore(target)
    target.__class__ = _subclass(target.__class__, mixin)


def restore(target: Any) -> None:
    target.__class__ = vars(type(target)).get("_extended_from", type(target))


def lightning_module_of(trainer: Any, name: str) -> Any:
    """A module of whichever of Lightning's two packages the trainer comes from."""
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return importlib.import_module(f"{package}.{name}")
