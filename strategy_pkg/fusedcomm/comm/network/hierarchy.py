"""The ranks of several hosts, as one Communicator.

A call is checked on the caller's thread. One worker then runs its agreement and its stages.
"""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm import _core
from fusedcomm._core import CommError
from fusedcomm.comm.adasum import adasum_allreduce
from fusedcomm.comm.communicator import DONE, Communicator, Handle, Op, Tensors
from fusedcomm.comm.gather import allgather_object, as_tensor
from fusedcomm.comm.handshake import Exchange
from fusedcomm.comm.host import HostCommunicator
from fusedcomm.comm.native import Borrowed
from fusedcomm.comm.network.agreement import Agreement
from fusedcomm.comm.network.messages import Messages
from fusedcomm.comm.network.stages import Stages
from fusedcomm.comm.network.task import Task
from fusedcomm.comm.network.watchdog import INTERVAL, Watchdog
from fusedcomm.comm.network.wire import Wire
from fusedcomm.comm.worker import Unfinished, Worker

# The host's own timeout is only a backstop for the watchdog's, which can name ranks of any host.
_BACKSTOP_SECONDS = 10
_CONNECT_SECONDS = 300


class HierarchicalCommunicator(Communicator):
    def __init__(
        self,
        exchange: Exchange,
        store: dist.Store,
        rank: int,
        job_ranks: Sequence[int],
        hosts: list[list[int]],
        timeout: float,
        cores: int,
    ) -> None:
        self.rank, self.size = rank, len(job_ranks)
        self.job_ranks, self.timeout = job_ranks, timeout
        self._store: dist.Store | None = store
        self._hosts, self._cores = hosts, cores
        members = next(members for members in hosts if rank in members)
        self._host = host = HostCommunicator(
            exchange, rank, job_ranks, timeout + _BACKSTOP_SECONDS, cores, members
        )
        wire = self._connect(dist.PrefixStore(exchange(secrets.token_hex(8))[0], store))
        self._agreement = Agreement(host, wire, rank, hosts)
        self._stages = Stages(host, wire, rank, hosts)
        self._watchdog = Watchdog(host, wire, rank, job_ranks, timeout)
        self._messages = Messages(host, wire, self._watchdog, job_ranks, timeout)
        self._worker = Worker("fusedcomm-hosts")
        self._tasks = Unfinished()
        parts = host, self._watchdog, self._messages, self._worker, self._tasks
        self._close = weakref.finalize(self, _close, os.getpid(), *parts)

    def allreduce(
        self, tensors: Tensors, op: Op = "sum", label: str = "", blocking: bool = True
    ) -> Handle:
        with self._checking("all_reduce") as held:
            tensors = held.on_host(tensors, True)
            self._host.require_reducible(tensors, op)
        signature = _sign("all_reduce", label, op, streams=[tensors])
        if self._agreement.can_carry(tensors, op):
            agree = partial(self._agreement.reach, signature, tensors, op)
            return self._start("all_reduce", label, held, signature, None, blocking, agree)
        stages = partial(self._stages.allreduce, tensors, op)
        if op == "adasum":
            stages = partial(adasum_allreduce, self, tensors, label)
        return self._start("all_reduce", label, held, signature, stages, blocking)

    def broadcast(
        self, tensors: Tensors, root: int = 0, label: str = "", blocking: bool = True
    ) -> Handle:
        with self._checking("broadcast") as held:
            self.require_rank("root", root)
            tensors = held.on_host(tensors, self.rank != root)
        signature = _sign("broadcast", label, root=root, streams=[tensors])
        stages = partial(self._stages.broadcast, tensors, root)
        return self._start("broadcast", label, held, signature, stages, blocking)

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, label: str = "", blocking: bool = True
    ) -> Handle:
        with self._checking("all_gather") as held:
            outputs, inputs = self._per_rank(held, outputs, True), held.on_host(inputs, False)
            _core.require_alike(outputs[self.rank], inputs)
        signature = _sign("all_gather", label, streams=outputs)
        stages = partial(self._stages.allgather, outputs, inputs)
        return self._start("all_gather", label, held, signature, stages, blocking)

    def reduce_scatter(
        self,
        outputs: Tensors,
        inputs: Sequence[Tensors],
        op: Op = "sum",
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        with self._checking("reduce_scatter") as held:
            if op == "adasum":
                raise ValueError("op adasum is defined only for all_reduce")
            outputs, inputs = held.on_host(outputs, True), self._per_rank(held, inputs, False)
            _core.require_alike(outputs, inputs[self.rank])
            self._host.require_reducible(outputs, op)
        signature = _sign("reduce_scatter", label, op, streams=inputs)
        stages = partial(self._stages.reduce_scatter, outputs, inputs, op)
        return self._start("reduce_scatter", label, held, signature, stages, blocking)

    def alltoall(
        self,
        outputs: Sequence[Tensors],
        inputs: Sequence[Tensors],
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        with self._checking("all_to_all") as held:
            outputs = self._per_rank(held, outputs, True)
            inputs = self._per_rank(held, inputs, False)
            _core.require_alike(outputs[self.rank], inputs[self.rank])
        signature = _sign("all_to_all", label, sent=inputs, received=outputs)
        stages = partial(self._stages.alltoall, outputs, inputs)
        return self._start("all_to_all", label, held, signature, stages, blocking)

    def barrier(self, label: str = "", blocking: bool = True) -> Handle:
        with self._checking("barrier") as held:
            signature = _sign("barrier", label)
        return self._start("barrier", label, held, signature, None, blocking)

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        with self._checking("send") as held:
            self.require_rank("destination", peer)
            (tensor,) = held.on_host([tensor], False)
        return self._messages.send(tensor, peer, tag, self._submit)

    def recv(self, tensor: Tensor, peer: int | None, tag: int = 0) -> Handle:
        with self._checking("recv"):
            peers = self.sources(peer)
        return self._messages.receive(tensor, peers, tag)

    def new_channel(self) -> Communicator:
        self._host.throw_if_failed()
        assert self._store is not None
        exchange = partial(allgather_object, self, label="making a channel")
        layout = self.rank, self.job_ranks, self._hosts, self.timeout, self._cores
        channel = HierarchicalCommunicator(exchange, self._store, *layout)
        channel.barrier("start-up")
        return channel

    def absent_ranks(self) -> list[int]:
        return self._watchdog.absent_ranks()

    def dead_ranks(self) -> list[int]:
        return self._host.dead_ranks()

    def failure(self) -> str:
        return self._host.failure()

    def drain(self) -> None:
        for task in self._tasks:
            task.wait()

    def abort(self, reason: str) -> None:
        self._host.abort(reason)

    def close(self) -> None:
        self._close()
        self._store = None
        self._stages.release()

    def describe(self) -> str:
        if len(self._hosts) == self.size:
            return f"gloo between {self.size} ranks that share no memory"
        return f"{self._host.describe()}, and gloo between {len(self._hosts)} hosts"

    def _connect(self, store: dist.Store) -> Wire:
        """On a thread, because gloo notices neither Ctrl-C nor a death while it connects."""
        made: Future[Wire] = Future()
        arguments = store, self.rank, self.size, min(self.timeout, _CONNECT_SECONDS)

        def make() -> None:
            try:
                made.set_result(Wire(*arguments))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=make, name="fusedcomm-connect", daemon=True).start()
        reason = ""
        while not reason and not wait([made], INTERVAL).done:
            reason = self._host.describe_departures("start-up")
        if not reason and (error := made.exception()):
            reason = self._host.describe_departures("start-up") or (
                f"Rank {self.job_ranks[self.rank]} cannot connect to the other hosts: {error}. "
                "Set GLOO_SOCKET_IFNAME to a network interface that reaches them."
            )
        if reason:
            self._host.abort(reason)
            self._host.close()
            raise CommError(reason)
        return made.result()

    @contextmanager
    def _checking(self, name: str) -> Iterator[Borrowed]:
        self._host.throw_if_failed()
        try:
            yield Borrowed()
        except ValueError as error:
            raise self.refusal(name, error) from None

    def _per_rank(
        self, held: Borrowed, parts: Sequence[Tensors], written: bool
    ) -> list[list[Tensor]]:
        if len(parts) != self.size:
            raise ValueError(f"expected one entry for each of {self.size} ranks, got {len(parts)}")
        return [held.on_host(part, written) for part in parts]

    def _start(
        self,
        name: str,
        label: str,
        held: Borrowed,
        signature: _core.Signature,
        stages: Callable[[], None] | None,
        blocking: bool,
        agree: Callable[[], bool] | None = None,
    ) -> Handle:
        def job() -> None:
            with self._watchdog.collective(name, label) as running:
                agreed = agree() if agree else self._agreement.reach(signature)
                running.assembled = True
                if not agreed:
                    raise CommError(self._explain_mismatch(running.call, signature))
                if stages:
                    stages()
                held.write_back()

        if self._worker.is_current():
            job()
            return DONE
        task = self._submit(self._worker, job)
        self._tasks.add(task)
        return DONE if blocking and task.wait() else task

    def _submit(self, worker: Worker, job: Callable[[], None]) -> Task:
        if worker.backlog() >= _core.MAX_IN_FLIGHT:
            limit = f"at most {_core.MAX_IN_FLIGHT} operations can be in flight"
            raise self.refusal("A call", f"{limit}; wait for some first")
        interrupted = partial(
            self._watchdog.fail, f"Rank {self.job_ranks[self.rank]} was interrupted."
        )
        task = Task(job, partial(self._watchdog.explain_delay, "A wait"), interrupted)
        worker.submit(task.run)
        return task

    def _explain_mismatch(self, call: str, signature: _core.Signature) -> str:
        mine = bytearray(signature.claims(self.rank, self.job_ranks))
        sizes = torch.full((self.size, 1), len(mine), device="cpu")
        self._stages.allgather([[size] for size in sizes], [sizes[self.rank]])
        claims = [bytearray(int(size)) for size in sizes]
        self._stages.allgather([[as_tensor(one)] for one in claims], [as_tensor(mine)])
        return _core.compare_claims(call, list(map(bytes, claims)), self.job_ranks)


def _sign(
    name: str,
    label: str,
    op: Op | None = None,
    root: int | None = None,
    streams: Sequence[Tensors] = (),
    sent: Sequence[Tensors] = (),
    received: Sequence[Tensors] = (),
) -> _core.Signature:
    lists = ([[*part] for part in parts] for parts in (streams, sent, received))
    return _core.Signature(name, label, op and _core.OPS[op], root, *lists)


def _close(
    owner: int,
    host: HostCommunicator,
    watchdog: Watchdog,
    messages: Messages,
    worker: Worker,
    tasks: Unfinished,
) -> None:
    if os.getpid() != owner:  # a forked child must not speak for its parent
        return
    if tasks or messages.sends:
        rank = host.job_ranks[host.rank]
        host.abort(f"Rank {rank} closed the group or exited while a call was unfinished.")
    watchdog.close()
    worker.close()
    host.close()
    messages.close()
