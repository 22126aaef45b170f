"""Changes the behaviour of one object, and of no other of its class."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar


class Mixin:
    """A copy or a pickle of an extended object is an object of its original class."""

    extended_from: ClassVar[type]
    own_attributes: ClassVar[tuple[str, ...]] = ()  # which copies go without

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        _, _, state, *items = reduced
        state = {
            name: value for name, value in (state or {}).items() if name not in self.own_attributes
        }
        return _blank, (self.extended_from,), state, *items


def extend(target: Any, mixin: Any) -> None:
    if not isinstance(target, mixin):
        target.__class__ = _subclass(target.__class__, mixin)


@cache
def _subclass(base: Any, mixin: Any) -> Any:
    # An object can change only to a class whose first base has its memory layout. So the original
    # class is the first base, and the mixin is moved ahead of it in the order of lookup.
    class MixinFirst(type(base)):  # type: ignore[misc]
        def mro(cls) -> Any:
            if mixin not in cls.__bases__:
                return super().mro()
            # An object that is extended twice has `Mixin` already.
            return [cls, *(k for k in mixin.__mro__ if k not in base.__mro__), *base.__mro__]

    # The name stays, because profilers and checkpoints record it.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    original = getattr(base, "extended_from", base)
    return MixinFirst(base.__name__, (base, mixin), {"extended_from": original, **names})


def _blank(kind: Any) -> Any:
    return kind.__new__(kind)


@contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    own = {name: vars(target)[name] for name in attributes.keys() & vars(target).keys()}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        vars(target).update(own)
