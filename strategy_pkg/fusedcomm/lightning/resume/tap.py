"""What lets a DataLoader fetch other keys than its sampler names."""

import copy
from collections.abc import Callable, Iterator
from typing import Any


class Tap:
    """Takes the sampler's place in the loader. For anyone but the Trainer, it is the sampler."""

    tapped: Any
    tapped_keys: Callable[[], Iterator[Any]] | None
    tapped_length: Callable[[], int] | None

    def __init__(self, sampler: Any) -> None:
        vars(self).update(tapped=sampler, tapped_keys=None, tapped_length=None)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.tapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.tapped, name, value)

    def __len__(self) -> int:
        return len(self.tapped) if self.tapped_length is None else self.tapped_length()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tapped) if self.tapped_keys is None else self.tapped_keys()

    def __reduce__(self) -> Any:
        return copy.copy, (self.tapped,)
