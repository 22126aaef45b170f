"""The buckets for one set of trainable parameters, and their progress through a reduction."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from fusedcomm.comm import Handle, trace
from fusedcomm.training.reducer.buckets import Scale
from fusedcomm.training.reducer.events import Origin
from fusedcomm.training.reducer.routes import Route


class Layout:
    """An index counts the reducer's parameters, a number buckets, and a position a bucket's own."""

    origin: Origin  # of the gradients in the present reduction

    def __init__(
        self, route: Route, parameters: Sequence[Tensor], names: list[str], members: list[int]
    ) -> None:
        self._route = route
        self.plan = route.plan(parameters, members)
        self.buckets = [route.new_bucket([parameters[i] for i in indices]) for indices in self.plan]
        self.places: dict[int, tuple[int, int]] = {}  # by index, a number and a position
        for number, (bucket, indices) in enumerate(zip(self.buckets, self.plan, strict=True)):
            bucket.number, bucket.names = number, [names[index] for index in indices]
            trace.name_tensors(bucket.label, bucket.names)
            self.places.update((index, (number, at)) for at, index in enumerate(indices))
        self.packed: set[int] = set()
        self.handles: list[Handle] = []  # of the buckets that have started

    def begin(self) -> None:
        self._early = self._route.begin(self.buckets)
        self.packed.clear()
        self.handles.clear()
        self._missing = [len(indices) for indices in self.plan]

    def pack(self, index: int, gradient: Tensor | None) -> None:
        number, position = self.places[index]
        self.packed.add(index)
        self._missing[number] -= 1
        self.buckets[number].pack(position, gradient)

    def frees(self, index: int) -> bool:
        return self._route.frees_gradients(self.buckets[self.places[index][0]])

    def start_full_buckets(self) -> None:
        """Stops at the first that is not full, since a channel matches calls by their order."""
        while (number := len(self.handles)) < self._early and not self._missing[number]:
            self.start(number)

    def start(self, number: int) -> None:
        self.buckets[number].seal(self.origin)
        self.handles.append(self._route.start(self.buckets[number]))

    def finish(self, indices: Iterable[int], scale: Scale, misplaced: list[bool]) -> None:
        for handle in self.handles:
            handle.wait()
        self.handles.clear()
        positions: list[list[int]] = [[] for _ in self.buckets]
        for number, position in map(self.places.__getitem__, indices):
            positions[number].append(position)
        for bucket in self.buckets:
            self._route.finish(bucket, positions[bucket.number], scale, misplaced[bucket.number])

    def not_finite(self, wait: bool = False) -> list[tuple[Origin, int]]:
        return [
            (origin or self.origin, own[at % len(own)])  # a bucket may hold each several times
            for bucket, own in zip(self.buckets, self.plan, strict=True)
            for origin, at in bucket.packer.not_finite(wait)
        ]
