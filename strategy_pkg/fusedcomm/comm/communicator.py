"""All that the layers above use to communicate, whichever transport carries it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fusedcomm._core import Fault
from fusedcomm.comm import trace
from fusedcomm.comm.call import Call, Kind, Op, Side, Tensors
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.transport import Handle, Transport

calls = [0]  # grows with every call that this process makes, on any channel
barriers = [0]


class Communicator:
    """One ordered channel of collectives among a fixed set of ranks.

    Every rank makes the same calls in the same order, from any thread. A call takes a list of
    tensors, of any dtypes and strides, and moves them as one. Unless it is `blocking`, it returns
    without waiting for any peer, and its tensors must be left alone until the handle's `wait`.

    A bad argument raises ValueError before anything is sent. If ranks disagree on a call or on its
    `label`, or one dies or keeps the others waiting for `timeout` seconds, all raise CommError, and
    raise the same from every later call.
    """

    def __init__(self, transport: Transport, traced: bool = True) -> None:
        """One transport's calls on another are not `traced`."""
        self.transport, self._traced = transport, traced
        self.job_ranks = transport.job_ranks  # each rank's number in the whole job, as errors use
        self.rank, self.size = transport.rank, len(self.job_ranks)
        self.timeout, self.spans_hosts = transport.timeout, transport.spans_hosts

    def start(self, call: Call, blocking: bool) -> Handle:
        calls[0] += 1
        try:
            if trace.is_on() and self._traced:
                return trace.start(self.transport, call, blocking)
            return self.transport.start(call, blocking)
        except ValueError as error:
            raise self.refusal(call.kind, error) from None

    def try_now(
        self,
        kind: Kind,
        outputs: Side,
        inputs: Side,
        op: Op | None = None,
        root: int | None = None,
        label: str = "",
    ) -> bool:
        """A short cut for the usual blocking call. If it returns False, it has done nothing.

        Where a call has a part for each rank, a side is a list of those, or the whole of them.
        With a `root`, that side is only the root's part, or None on ranks that have none.
        """
        calls[0] += 1
        return not trace.is_on() and self.transport.try_now(kind, outputs, inputs, op, root, label)

    def allreduce(
        self, tensors: Tensors, op: Op = "sum", label: str = "", blocking: bool = True
    ) -> Handle:
        """In place. All ranks get the same bits."""
        return self.start(Call("all_reduce", (tensors,), (), label, op), blocking)

    def allreduce_now(self, tensor: Tensor, op: Op) -> None:
        """A blocking `allreduce`, by the transport's shortest path."""
        calls[0] += 1
        if trace.is_on() or not self.transport.try_now("all_reduce", tensor, None, op, None, ""):
            self.allreduce([tensor], op)

    def broadcast(
        self, tensors: Tensors, root: int = 0, label: str = "", blocking: bool = True
    ) -> Handle:
        """In place."""
        outputs, inputs = ([], [tensors]) if root == self.rank else ([tensors], [])
        return self.start(Call("broadcast", outputs, inputs, label, None, root), blocking)

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, label: str = "", blocking: bool = True
    ) -> Handle:
        """`outputs[r]` receives rank r's inputs. Shapes may differ from rank to rank."""
        return self.start(Call("all_gather", outputs, (inputs,), label), blocking)

    def reduce_scatter(
        self,
        outputs: Tensors,
        inputs: Sequence[Tensors],
        op: Op = "sum",
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        """Rank r's outputs receive the reduction of all ranks' `inputs[r]`, which may be empty."""
        return self.start(Call("reduce_scatter", (outputs,), inputs, label, op), blocking)

    def alltoall(
        self,
        outputs: Sequence[Tensors],
        inputs: Sequence[Tensors],
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        """`inputs[r]` goes to rank r and `outputs[r]` comes from it. Either may be empty."""
        return self.start(Call("all_to_all", outputs, inputs, label), blocking)

    def barrier(self, label: str = "", blocking: bool = True) -> Handle:
        """Ends when all ranks have entered it and all earlier calls have ended."""
        barriers[0] += 1
        return self.start(Call("barrier", (), (), label), blocking)

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        """Never blocking, and outside the order of collectives, so a barrier does not imply it."""
        self._require_member("send", "destination", peer)
        return self.start(Call("send", (), [[tensor]], "", None, peer, tag), False)

    def recv(self, tensor: Tensor, peer: int | None, tag: int = 0) -> Handle:
        """Takes the oldest message with this tag from `peer`, or from any other rank if None.

        The message must have the tensor's dtype and number of elements.
        """
        self._require_member("recv", "source", peer or 0)
        return self.start(Call("recv", [[tensor]], (), "", None, peer, tag), False)

    def new_channel(self) -> "Communicator":
        """A blocking collective. The same ranks, with an order of calls of their own."""
        exchange = partial(allgather_object, self, label="making a channel")
        return Communicator(self.transport.new_channel(exchange), self._traced)

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A blocking collective. An uninitialised tensor that this channel moves at its fastest.

        It stays valid after `close`.
        """
        label = f"allocating {numel * dtype.itemsize} bytes"
        exchange = partial(allgather_object, self, label=label)
        return self.transport.allocate(numel, dtype, device, exchange)

    def counterparts(self, tensor: Tensor) -> list[int] | None:
        """If all ranks share a tensor from `allocate`: the address of each one's, from here."""
        return self.transport.counterparts(tensor)

    def connect_device(self, device: torch.device) -> None:
        """A blocking collective, after which no call on this device waits for a connection."""
        self.allocate(0, torch.float32, device)

    def confirm(self) -> None:
        """Raises CommError if tensors may hold the result of an incomplete call, on any channel.

        On a device, `wait` returns before the result exists, and a later fault can leave garbage in
        its place. Call this before saving what was computed from results. It waits for the device,
        but for no peer.
        """
        self.transport.confirm()

    def absent_ranks(self) -> list[int]:
        """The ranks for which the running collective is known to be waiting. Never blocks."""
        return self.transport.health().absent

    def dead_ranks(self) -> list[int]:
        """The job ranks that are known to have died. Never blocks."""
        return self.transport.health().dead

    def failure(self) -> Fault | None:
        """What later calls will raise. Never blocks."""
        return self.transport.health().fault

    def set_timeout(self, seconds: float) -> None:
        """For this rank's waits on this channel, and on those that are made from it later."""
        self.timeout = seconds
        self.transport.set_timeout(seconds)

    def drain(self) -> None:
        """Waits for every collective that this rank has started."""
        self.transport.drain()

    def abort(self, reason: Fault | str) -> None:
        """Makes running and later calls raise, here and on the peers. Never blocks."""
        if isinstance(reason, str):
            reason = Fault.aborted([self.job_ranks[self.rank]], reason)
        self.transport.abort(reason)

    def close(self) -> None:
        """Leaves without waiting for peers. Unfinished calls fail."""
        self.transport.close()

    def describe(self) -> str:
        """The transport and kernels in use, in a few words."""
        return self.transport.describe()

    def refusal(self, call: str, problem: object) -> ValueError:
        return ValueError(f"{call} on rank {self.job_ranks[self.rank]}: {problem}.")

    def _require_member(self, call: str, role: str, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise self.refusal(call, f"{role} {rank} is not in a group of {self.size} ranks")
