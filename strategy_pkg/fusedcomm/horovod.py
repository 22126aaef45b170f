"""`import fusedcomm.horovod as hvd` replaces `import horovod.torch as hvd`, as of Horovod 0.28.

These are fusedcomm's own functions, with Horovod's gradients, exception types and warnings.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

import torch.distributed as dist
from torch import Tensor

from fusedcomm.api import control, process_sets, state, training
from fusedcomm.api.control import poll as poll
from fusedcomm.api.control import synchronize as synchronize
from fusedcomm.api.forms import derive
from fusedcomm.api.process_sets import ProcessSet as ProcessSet
from fusedcomm.api.process_sets import global_process_set as global_process_set
from fusedcomm.api.runtime import cross_rank as cross_rank
from fusedcomm.api.runtime import cross_size as cross_size
from fusedcomm.api.runtime import init as init
from fusedcomm.api.runtime import is_initialized as is_initialized
from fusedcomm.api.runtime import local_rank as local_rank
from fusedcomm.api.runtime import local_size as local_size
from fusedcomm.api.runtime import rank as rank
from fusedcomm.api.runtime import shutdown as shutdown
from fusedcomm.api.runtime import size as size
from fusedcomm.api.timeline import start_timeline as start_timeline
from fusedcomm.api.timeline import stop_timeline as stop_timeline
from fusedcomm.api.training import SyncBatchNorm as SyncBatchNorm
from fusedcomm.comm import CommError
from fusedcomm.ops.compression import Compression as Compression
from fusedcomm.ops.convention import Convention
from fusedcomm.ops.reductions import Adasum as Adasum
from fusedcomm.ops.reductions import Average as Average
from fusedcomm.ops.reductions import Max as Max
from fusedcomm.ops.reductions import Min as Min
from fusedcomm.ops.reductions import Product as Product
from fusedcomm.ops.reductions import ReduceOp as ReduceOp
from fusedcomm.ops.reductions import Sum as Sum
from fusedcomm.ops.reductions import op_name
from fusedcomm.ops.sparse import PendingSparse, start_sparse_allreduce

P = ParamSpec("P")
T = TypeVar("T")


class HorovodInternalError(CommError):
    """A collective failed."""


class _Refusal(ValueError, RuntimeError):
    """Horovod raises the first for arguments that Python checks, and the second for C++'s."""


_HOROVOD = Convention(
    refusal=_Refusal,
    true_gradients=False,
    failure=HorovodInternalError,
    misuse=AssertionError,
    pedantic=True,
)


def _with_its_errors(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def translated(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except CommError as error:
            raise HorovodInternalError(*error.args) from None

    return translated


allreduce = derive("allreduce", _HOROVOD)
allreduce_ = derive("allreduce_", _HOROVOD)
allreduce_async = derive("allreduce_async", _HOROVOD)
allreduce_async_ = derive("allreduce_async_", _HOROVOD)
grouped_allreduce = derive("grouped_allreduce", _HOROVOD)
grouped_allreduce_ = derive("grouped_allreduce_", _HOROVOD)
grouped_allreduce_async = derive("grouped_allreduce_async", _HOROVOD)
grouped_allreduce_async_ = derive("grouped_allreduce_async_", _HOROVOD)
allgather = derive("allgather", _HOROVOD)
allgather_async = derive("allgather_async", _HOROVOD)
grouped_allgather = derive("grouped_allgather", _HOROVOD)
grouped_allgather_async = derive("grouped_allgather_async", _HOROVOD)
broadcast = derive("broadcast", _HOROVOD)
broadcast_ = derive("broadcast_", _HOROVOD)
broadcast_async = derive("broadcast_async", _HOROVOD)
broadcast_async_ = derive("broadcast_async_", _HOROVOD)
alltoall = derive("alltoall", _HOROVOD)
alltoall_async = derive("alltoall_async", _HOROVOD)
reducescatter = derive("reducescatter", _HOROVOD)
reducescatter_async = derive("reducescatter_async", _HOROVOD)
grouped_reducescatter = derive("grouped_reducescatter", _HOROVOD)
grouped_reducescatter_async = derive("grouped_reducescatter_async", _HOROVOD)

allgather_object = _with_its_errors(control.allgather_object)
barrier = _with_its_errors(control.barrier)
join = _with_its_errors(control.join)
add_process_set = _with_its_errors(process_sets.add_process_set)
remove_process_set = _with_its_errors(process_sets.remove_process_set)
broadcast_object = _with_its_errors(state.broadcast_object)
broadcast_optimizer_state = _with_its_errors(state.broadcast_optimizer_state)
broadcast_parameters = _with_its_errors(state.broadcast_parameters)

DistributedOptimizer = functools.partial(training.DistributedOptimizer, convention=_HOROVOD)


def sparse_allreduce_async(
    tensor: Tensor, name: str, op: ReduceOp, process_set: ProcessSet = global_process_set
) -> PendingSparse:
    engine = process_sets.team_of(process_set).engine
    return start_sparse_allreduce(engine, tensor, name, op_name(op), _HOROVOD)


def _never(verbose: bool = False) -> bool:
    """fusedcomm is not built with this library."""
    return False


mpi_built = mpi_enabled = mpi_threads_supported = _never
nccl_built = ddl_built = ccl_built = rocm_built = _never


def gloo_built(verbose: bool = False) -> bool:
    """Whether torch has gloo."""
    return dist.is_gloo_available()


def gloo_enabled() -> bool:
    """Whether gloo carries any of this job's named ops."""
    return "gloo" in process_sets.team_of(global_process_set).comm.describe()


def cuda_built(verbose: bool = False) -> bool:
    """Whether fusedcomm's own CUDA module is installed."""
    return importlib.util.find_spec("fusedcomm._cuda") is not None


def __getattr__(name: str) -> NoReturn:
    instead = {
        "elastic": "torchrun's --max-restarts, and checkpoints",
        "start_timeline": "torch.profiler",
        "stop_timeline": "torch.profiler",
    }
    hint = f"; use {instead[name]}" if name in instead else ""
    raise AttributeError(f"module 'fusedcomm.horovod' has no attribute {name!r}{hint}")
