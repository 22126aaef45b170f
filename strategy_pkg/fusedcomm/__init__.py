"""A Lightning strategy and a torch.distributed backend with their own fast collectives.

`import torch` imports this package, so it loads nothing heavy until a name is used.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fusedcomm import _autoload

if TYPE_CHECKING:
    from fusedcomm._core import CommError as CommError
    from fusedcomm.api.collectives import allgather as allgather
    from fusedcomm.api.collectives import allgather_async as allgather_async
    from fusedcomm.api.collectives import allreduce as allreduce
    from fusedcomm.api.collectives import allreduce_ as allreduce_
    from fusedcomm.api.collectives import allreduce_async as allreduce_async
    from fusedcomm.api.collectives import allreduce_async_ as allreduce_async_
    from fusedcomm.api.collectives import alltoall as alltoall
    from fusedcomm.api.collectives import alltoall_async as alltoall_async
    from fusedcomm.api.collectives import broadcast as broadcast
    from fusedcomm.api.collectives import broadcast_ as broadcast_
    from fusedcomm.api.collectives import broadcast_async as broadcast_async
    from fusedcomm.api.collectives import broadcast_async_ as broadcast_async_
    from fusedcomm.api.collectives import grouped_allgather as grouped_allgather
    from fusedcomm.api.collectives import grouped_allgather_async as grouped_allgather_async
    from fusedcomm.api.collectives import grouped_allreduce as grouped_allreduce
    from fusedcomm.api.collectives import grouped_allreduce_ as grouped_allreduce_
    from fusedcomm.api.collectives import grouped_allreduce_async as grouped_allreduce_async
    from fusedcomm.api.collectives import grouped_allreduce_async_ as grouped_allreduce_async_
    from fusedcomm.api.collectives import grouped_reducescatter as grouped_reducescatter
    from fusedcomm.api.collectives import grouped_reducescatter_async as grouped_reducescatter_async
    from fusedcomm.api.collectives import reducescatter as reducescatter
    from fusedcomm.api.collectives import reducescatter_async as reducescatter_async
    from fusedcomm.api.control import allgather_object as allgather_object
    from fusedcomm.api.control import barrier as barrier
    from fusedcomm.api.control import join as join
    from fusedcomm.api.control import poll as poll
    from fusedcomm.api.control import sparse_allreduce_async as sparse_allreduce_async
    from fusedcomm.api.control import synchronize as synchronize
    from fusedcomm.api.process_sets import ProcessSet as ProcessSet
    from fusedcomm.api.process_sets import add_process_set as add_process_set
    from fusedcomm.api.process_sets import global_process_set as global_process_set
    from fusedcomm.api.process_sets import remove_process_set as remove_process_set
    from fusedcomm.api.runtime import cross_rank as cross_rank
    from fusedcomm.api.runtime import cross_size as cross_size
    from fusedcomm.api.runtime import init as init
    from fusedcomm.api.runtime import is_initialized as is_initialized
    from fusedcomm.api.runtime import local_rank as local_rank
    from fusedcomm.api.runtime import local_size as local_size
    from fusedcomm.api.runtime import rank as rank
    from fusedcomm.api.runtime import shutdown as shutdown
    from fusedcomm.api.runtime import size as size
    from fusedcomm.api.state import broadcast_object as broadcast_object
    from fusedcomm.api.state import broadcast_optimizer_state as broadcast_optimizer_state
    from fusedcomm.api.state import broadcast_parameters as broadcast_parameters
    from fusedcomm.api.timeline import start_timeline as start_timeline
    from fusedcomm.api.timeline import stop_timeline as stop_timeline
    from fusedcomm.api.training import DistributedOptimizer as DistributedOptimizer
    from fusedcomm.api.training import SyncBatchNorm as SyncBatchNorm
    from fusedcomm.lightning.unified import FusedCommStrategy as FusedCommStrategy
    from fusedcomm.ops.compression import Compression as Compression
    from fusedcomm.ops.reductions import Adasum as Adasum
    from fusedcomm.ops.reductions import Average as Average
    from fusedcomm.ops.reductions import Max as Max
    from fusedcomm.ops.reductions import Min as Min
    from fusedcomm.ops.reductions import Product as Product
    from fusedcomm.ops.reductions import ReduceOp as ReduceOp
    from fusedcomm.ops.reductions import Sum as Sum

# The public names, by the module that defines them.
_PUBLIC = {
    "_core": ["CommError"],
    "api.collectives": [
        "allgather",
        "allgather_async",
        "allreduce",
        "allreduce_",
        "allreduce_async",
        "allreduce_async_",
        "alltoall",
        "alltoall_async",
        "broadcast",
        "broadcast_",
        "broadcast_async",
        "broadcast_async_",
        "grouped_allgather",
        "grouped_allgather_async",
        "grouped_allreduce",
        "grouped_allreduce_",
        "grouped_allreduce_async",
        "grouped_allreduce_async_",
        "grouped_reducescatter",
        "grouped_reducescatter_async",
        "reducescatter",
        "reducescatter_async",
    ],
    "api.control": [
        "allgather_object",
        "barrier",
        "join",
        "poll",
        "sparse_allreduce_async",
        "synchronize",
    ],
    "api.process_sets": [
        "ProcessSet",
        "add_process_set",
        "global_process_set",
        "remove_process_set",
    ],
    "api.runtime": [
        "cross_rank",
        "cross_size",
        "init",
        "is_initialized",
        "local_rank",
        "local_size",
        "rank",
        "shutdown",
        "size",
    ],
    "api.state": ["broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"],
    "api.timeline": ["start_timeline", "stop_timeline"],
    "api.training": ["DistributedOptimizer", "SyncBatchNorm"],
    "lightning.unified": ["FusedCommStrategy"],
    "ops.compression": ["Compression"],
    "ops.reductions": ["Adasum", "Average", "Max", "Min", "Product", "ReduceOp", "Sum"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("parallel", "testing"):
        return importlib.import_module(f"fusedcomm.{name}")
    # A project on the separate package needs the class that derives from that one's DDPStrategy.
    standalone = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    if name == "FusedCommStrategy" and standalone:
        return importlib.import_module("fusedcomm.lightning.standalone").FusedCommStrategy
    if name not in _HOMES:
        raise AttributeError(f"module 'fusedcomm' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"fusedcomm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


# Also serves those who switch torch's autoloading off.
_autoload.install()
