"""The uses of torch's private API. `_torch_needs.py` lists their names, and checks them.

Three more are too entwined with their subjects to stand here: `backend/base.py`,
`testing/worlds.py`, and the flag that a GradScaler looks for in `training/horovod/optimizer.py`.
"""

import copy
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from fusedcomm._torch_needs import check_torch

check_torch()
BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # the base of all of torch's
pytree = torch.utils._pytree


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: runs `callback` just before the user's `backward()` returns.

    Reentrant checkpointing runs a backward pass of its own inside one node of the outer pass. When
    such a pass ends, the callback is queued again from a hook on that node.
    """

    def pass_ended() -> None:
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:
            callback()
            return

        def node_ended(*_: Any) -> None:
            hook.remove()
            after_outermost_backward(callback)

        hook = outer_node.register_hook(node_ended)

    torch.autograd.Variable._execution_engine.queue_callback(pass_ended)


@contextmanager
def dead_workers_raise_in_fetch() -> Iterator[None]:
    """Or a signal handler raises, wherever the main thread is when a loader's worker dies."""
    # Now, or the first loader would put it around ours.
    torch.utils.data._utils.signal_handling._set_SIGCHLD_handler()
    torchs = signal.getsignal(signal.SIGCHLD)
    if not callable(torchs) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handler(*arguments: Any) -> None:
        try:
            torchs(*arguments)
        except RuntimeError as error:
            logging.getLogger(__name__).error("%s", error)

    signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, torchs)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """In one launch, on a device."""
    torch._foreach_copy_(list(targets), list(sources))


def times_written(tensor: torch.Tensor) -> int:
    return tensor._version


def split_step(
    optimizer: torch.optim.Optimizer,
) -> tuple[Callable[..., Any], Callable[[Callable[..., Any]], Callable[..., Any]] | None]:
    """`optimizer.step` without its hooks, as a function of the optimizer, and what adds them.

    A step that anyone but torch has wrapped cannot be taken apart, and keeps its hooks.
    """
    of_class: Any = type(optimizer).step
    own = vars(optimizer).get("step")
    add_hooks = torch.optim.Optimizer.profile_hook_step
    by_scheduler = getattr(own, "_wrapped_by_lr_sched", False)
    torchs_own = getattr(of_class, "__code__", None) is add_hooks(print).__code__ and (
        own is None or (by_scheduler and getattr(own, "__wrapped__", None) is of_class)
    )
    if not torchs_own:
        whole = of_class if own is None else lambda _, *args, **kwargs: own(*args, **kwargs)
        return whole, None

    def bare(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if by_scheduler:
            optimizer._opt_called = True
        return of_class.__wrapped__(optimizer, *args, **kwargs)

    return bare, add_hooks


def is_in_backward() -> bool:
    """Whether this thread is working for a backward pass."""
    return torch._C._current_graph_task_id() != -1


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def storage_users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    """The parameters and buffers that the user told DistributedDataParallel to leave alone."""
    marked = (name for name, p in module.named_parameters() if getattr(p, "_ddp_ignored", False))
    return {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *marked}


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's live table, which shows a buffer that has been assigned anew."""
    return module._buffers


@contextmanager
def graphs_split_at(bucket_mb: float) -> Iterator[None]:
    """Makes torch.compile cut graphs between buckets, as it does inside DDP's forward pass."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    before = ddp._active_ddp_module
    # It refuses less than DDP's first bucket.
    ddp._active_ddp_module = SimpleNamespace(bucket_bytes_cap=max(bucket_mb, 1) * 2**20)
    try:
        yield
    finally:
        ddp._active_ddp_module = before


def gloo_options(address: str, timeout: timedelta) -> Any:
    """For a ProcessGroupGloo that listens on this address."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return options


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def premul_factor(op: dist.ReduceOp) -> torch.Tensor | float:
    factor: torch.Tensor | float = op.__getstate__()[1]  # type: ignore[index]
    return factor


def native_work_for_join(work: dist.Work) -> dist.Work:
    """Turns the Work that DDP's `join` asks for into one that lives in C++, and leaves others be.

    `join` hands it to the C++ reducer and drops it. The reducer would wait for ever on a Python
    Work that has been collected, and cannot read its result. The native kind is no use in general,
    because its `wait` hides failures; here the next collective reports them.
    """
    frame: Any = sys._getframe(1)
    for _ in range(4):  # the group's method, all_reduce, its decorator, and their caller
        if frame.f_code.co_name == "notify_join_context":
            c10d: Any = torch._C._distributed_c10d
            native: dist.Work = c10d._create_work_from_future(work.get_future())
            return native
        frame = frame.f_back or frame
    return work


def is_registered(group: dist.ProcessGroup) -> bool:
    """Whether torch has finished making the group, and has not destroyed it."""
    return group in dist.distributed_c10d._world.pg_map


def raw_cuda_stream_reader(device_index: int) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, device_index)


def running_workers(loader: Any) -> bool:
    """Whether the next `iter` of a DataLoader goes on with its persistent workers."""
    return bool(loader.persistent_workers and loader.num_workers and loader._iterator is not None)


def iterate_with(loader: Any, sampler: Any, attributes: dict[str, Any]) -> Iterator[Any]:
    """`iter(loader)` as if it had these attributes, of which `sampler` yields its keys."""
    if running_workers(loader):
        loader._iterator._index_sampler = sampler
    own = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        batches: Iterator[Any] = iter(loader)
        return batches
    finally:
        vars(loader).update(own)


def native_collectives_started() -> int:
    """By the groups of torch's own backends."""
    groups = dist.distributed_c10d._world.pg_map.items()
    counting: Any = (group for group, (name, _) in groups if "gloo" in name or "nccl" in name)
    return sum(group._get_sequence_number_for_group() for group in counting)


def set_update_count(metric: Any, count: int) -> None:
    """Of a torchmetrics object whose state has been replaced."""
    metric._update_count, metric._computed = count, None


def copy_loader(loader: Any, attributes: dict[str, Any]) -> Any:
    """A DataLoader with other attributes, and none of the original's workers."""
    copied = copy.copy(loader)
    vars(copied).update(attributes, _iterator=None)
    return copied


def count_in(state: dict[str, Any], change: int = 0) -> int:
    """The batches that a StatefulDataLoader's state has yielded, after adding `change` in place."""
    within, key = (
        (state["_snapshot"], "_snapshot_step") if "_snapshot" in state else (state, "_num_yielded")
    )
    within[key] = within.get(key, 0) + change
    return int(within[key]) + int(state.get("_steps_since_snapshot", 0))
