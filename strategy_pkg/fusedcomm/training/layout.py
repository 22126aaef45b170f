"""The buckets for one set of trainable parameters, and their progress through a reduction."""

from collections.abc import Sequence

from torch import Tensor

from fusedcomm.comm import Communicator, Handle, Op
from fusedcomm.options import Options
from fusedcomm.training.buckets import Bucket, plan_buckets


class Layout:
    def __init__(self, parameters: Sequence[Tensor], members: list[int], options: Options) -> None:
        self.plan = plan_buckets(parameters, members, options.fusion_threshold_mb)
        self.buckets = [
            Bucket([parameters[index] for index in indices], options.compression)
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
        self.packed: set[int] = set()
        self.handles: list[Handle] = []
        self._missing: list[int] = []

    def begin(self) -> None:
        for bucket in self.buckets:
            bucket.claim()
        self.packed.clear()
        self.handles.clear()
        self._missing = [len(indices) for indices in self.plan]

    def pack(self, index: int, gradient: Tensor | None) -> bool:
        number, position = self.places[index]
        self.packed.add(index)
        self._missing[number] -= 1
        return self.buckets[number].pack(position, gradient)

    def launch_full_buckets(self, comm: Communicator, op: Op) -> None:
        """Only in order, because the channel matches the ranks' calls by their order."""
        while len(self.handles) < len(self.buckets) and not self._missing[len(self.handles)]:
            self.launch(len(self.handles), comm, op)

    def launch(self, number: int, comm: Communicator, op: Op) -> None:
        flat = self.buckets[number].flat
        self.handles.append(comm.allreduce([flat], op, self._labels[number], blocking=False))

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()
        self.handles.clear()
