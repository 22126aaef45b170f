"""Every use of torch's private API, so that a new torch release has one file to check."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# The id of the backward pass that this thread is running, or -1.
current_backward_id: Callable[[], int] = torch._C._current_graph_task_id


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


def storage_users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    """The parameters and buffers that the user told DistributedDataParallel to leave alone."""
    marked = (name for name, p in module.named_parameters() if getattr(p, "_ddp_ignored", False))
    return {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *marked}


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's live table, which shows a buffer that has been assigned anew."""
    return module._buffers


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


class PythonProcessGroup(dist.ProcessGroup):
    """What torch expects of a group beyond its collectives, and assumes that C++ provides."""

    supports_splitting = False
    supports_coalescing = False

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self._name = ""
        self._description = ""

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    # Older spellings, which torch's C++ and releases before 2.13 call.
    def _allgather_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single(*args, **kwargs)
