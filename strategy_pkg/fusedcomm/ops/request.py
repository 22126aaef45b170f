"""One rank's part in a named op, and what every kind of op provides."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from fusedcomm.comm import Communicator, Fault, streams
from fusedcomm.comm.native import DTYPE_CODES

# A tensor's dtype, shape and kind of device. A size that may differ between ranks is None.
Description = tuple[str, tuple[int | None, ...], str]

DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in DTYPE_CODES}


class Request:
    """The results are in `outputs` once it is `done` without an `error`."""

    name = ""
    submitted = 0.0
    done = False
    error: Fault | None = None
    reported = False  # as stalled
    # What each rank's `extent` was, or None for a rank that had joined.
    extents: Sequence[Any] = ()

    def __init__(
        self,
        collective: "Collective",
        inputs: list[Tensor],
        outputs: list[Tensor],
        extent: Any = (),
    ) -> None:
        self.collective, self.inputs, self.outputs = collective, inputs, outputs
        self.extent = extent  # what the peers need to know, and need not have in common
        # Another thread may run the transfer. These events follow the latest work on the tensors.
        self.marks = streams.mark(streams.devices_of(inputs))


class Collective:
    """A kind of op. Its attributes are plain values, on which the ranks must agree."""

    kind: ClassVar[str]
    rows_may_differ: ClassVar[bool] = False

    def prepare(self, comm: Communicator, tensors: list[Tensor], in_place: bool) -> Request:
        """Raises ValueError for what this rank can tell is wrong. Never communicates."""
        raise NotImplementedError

    def stand_in(self, descriptions: Sequence[Description]) -> Request | None:
        """The part of a rank that has joined, or None if the op cannot do without it."""
        return None

    def fusion_key(self, request: Request) -> Hashable:
        """The same on all ranks. Requests with equal keys travel together."""
        return self.kind

    def transfer(self, comm: Communicator, requests: Sequence[Request], label: str) -> None:
        """Blocking collectives that fill the outputs of requests with this fusion key."""
        raise NotImplementedError

    def finish(self, outputs: list[Tensor]) -> None:
        """Local work on the outputs, left to the thread that asks for them."""

    def describe(self, tensor: Tensor) -> Description:
        shape = (None, *tensor.shape[1:]) if self.rows_may_differ else tuple(tensor.shape)
        return DTYPE_NAMES[tensor.dtype], shape, tensor.device.type
