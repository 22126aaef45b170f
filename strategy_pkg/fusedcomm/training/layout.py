"""The buckets for one set of trainable parameters, and their progress through a reduction."""

from collections.abc import Sequence

from torch import Tensor

from fusedcomm.comm import Communicator, Handle, Op, trace
from fusedcomm.options import Options
from fusedcomm.training.buckets import plan_buckets, unpack_places
from fusedcomm.training.device_bucket import DeviceBucket, new_bucket


class Layout:
    def __init__(
        self, parameters: Sequence[Tensor], names: list[str], members: list[int], options: Options
    ) -> None:
        self.plan = plan_buckets(parameters, members, options.fusion_threshold_mb)
        self.buckets = [
            new_bucket([parameters[index] for index in indices], options.compression)
            for indices in self.plan
        ]
        # For each parameter index, its bucket's number and its position in that bucket.
        self.places = {
            index: (number, position)
            for number, indices in enumerate(self.plan)
            for position, index in enumerate(indices)
        }
        self._labels = [
            f"gradient bucket {number}, layout {bucket.layout_digest:08x}"
            for number, bucket in enumerate(self.buckets)
        ]
        for label, indices in zip(self._labels, self.plan, strict=True):
            trace.name_tensors(label, [names[index] for index in indices])
        self._on_device = {
            number: bucket
            for number, bucket in enumerate(self.buckets)
            if isinstance(bucket, DeviceBucket)
        }
        self._first_held = len(self.buckets)
        self.packed: set[int] = set()
        self.handles: list[Handle] = []
        self._missing: list[int] = []

    def begin(self, hold: bool) -> None:
        """With `hold`, no bucket on a device is launched before backward has ended."""
        for bucket in self.buckets:
            bucket.claim()
        # Until `relocate`, the channel may have yet to connect the devices, which waits for peers.
        held = (n for n, bucket in self._on_device.items() if hold or not bucket.relocated)
        self._first_held = next(held, len(self.buckets))
        self.packed.clear()
        self.handles.clear()
        self._missing = [len(indices) for indices in self.plan]

    def pack(self, index: int, gradient: Tensor | None) -> bool:
        number, position = self.places[index]
        self.packed.add(index)
        self._missing[number] -= 1
        return self.buckets[number].pack(position, gradient)

    def has_full_bucket(self) -> bool:
        """Only the next counts, because the channel matches the ranks' calls by their order."""
        return len(self.handles) < self._first_held and not self._missing[len(self.handles)]

    def launch_full_buckets(self, comm: Communicator, op: Op) -> None:
        while self.has_full_bucket():
            self.launch(len(self.handles), comm, op)

    def launch(self, number: int, comm: Communicator, op: Op) -> None:
        flat = self.buckets[number].seal()
        self.handles.append(comm.allreduce([flat], op, self._labels[number], blocking=False))

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()
        self.handles.clear()

    def unpack(self, indices: list[int], scale: float) -> None:
        unpack_places(self.buckets, (self.places[index] for index in indices), scale)

    def not_finite_earlier(self) -> list[int]:
        """The parameters whose gradient, on a device, was not finite in an earlier reduction."""
        return [self.plan[n][at] for n, b in self._on_device.items() for at in b.read_flags()]

    def request_flags(self) -> None:
        for bucket in self._on_device.values():
            bucket.request_flags()
