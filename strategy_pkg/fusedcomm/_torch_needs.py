"""What we need of torch beyond its public API, and the check that it is all there.

No upper pin keeps a new release of torch away, so this is what finds one that we cannot run on.
"""

import pkgutil
from collections.abc import Iterable

import torch
from packaging.version import Version

OLDEST, NEWEST_TESTED = Version("2.11"), Version("2.16")

_C10D = "torch.distributed.distributed_c10d"
EVERYWHERE = (
    "torch._C._current_autograd_node",
    "torch._C._current_graph_task_id",
    "torch._C._distributed_c10d._create_work_from_future",
    "torch._C._storage_Use_Count",
    "torch._foreach_add_",
    "torch._foreach_copy_",
    "torch._foreach_mul",
    "torch._foreach_mul_",
    "torch._foreach_norm",
    "torch._foreach_zero_",
    "torch.Tensor._version",
    "torch.UntypedStorage._cdata",
    "torch.autograd.Variable._execution_engine.queue_callback",
    "torch.autograd.profiler._is_profiler_enabled",
    "torch.distributed.ProcessGroup._device_types",
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.ProcessGroup._get_sequence_number_for_group",
    "torch.distributed.ProcessGroup._set_group_desc",
    "torch.distributed.ProcessGroup._set_group_name",
    "torch._C._distributed_c10d.ProcessGroupGloo._Options._devices",
    "torch._C._distributed_c10d.ProcessGroupGloo._Options._timeout",
    f"{_C10D}._get_default_store",
    f"{_C10D}._world.pg_map",
    "torch.nn.modules.batchnorm._BatchNorm",
    "torch.nn.parallel.DistributedDataParallel._active_ddp_module",
    "torch.optim.Optimizer.profile_hook_step",
    "torch.utils._pytree.tree_flatten_with_path",
    "torch.utils._pytree.tree_map",
    "torch.utils.data.DataLoader._index_sampler",
    "torch.utils.data._utils.signal_handling._set_SIGCHLD_handler",
)
WITH_CUDA = ("torch._C._cuda_getCurrentRawStream",)
# Only `fusedcomm.testing` needs these, so training goes on without them.
FOR_THREADS = (
    "torch._C._distributed_c10d._set_thread_isolation_mode",
    f"{_C10D}._World",
    f"{_C10D}._backend",
    f"{_C10D}._default_pg_init_method",
    f"{_C10D}._update_default_pg",
)


def check_torch(also: Iterable[str] = ()) -> None:
    """Raises one error that names everything that the installed release lacks."""
    cure = f"pip install 'torch>={OLDEST},<={NEWEST_TESTED}.99'"
    if Version(torch.__version__).release < OLDEST.release:
        raise RuntimeError(
            f"fusedcomm needs torch {OLDEST} or later, and this is {torch.__version__}. Run: {cure}"
        )
    wanted = *EVERYWHERE, *(WITH_CUDA if torch.version.cuda else ()), *also
    if missing := [name for name in wanted if not _exists(name)]:
        raise RuntimeError(
            f"fusedcomm cannot run on torch {torch.__version__}, which lacks {', '.join(missing)}. "
            f"Upgrade fusedcomm, or run: {cure}"
        )


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
