"""The public forms of the collectives."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedcomm.api.forms import derive
from fusedcomm.ops.pending import PendingOp

_Single = Callable[..., Tensor]
_Grouped = Callable[..., list[Tensor]]
_Async = Callable[..., PendingOp]

allreduce: _Single = derive("allreduce")
allreduce_: _Single = derive("allreduce_")
allreduce_async: _Async = derive("allreduce_async")
allreduce_async_: _Async = derive("allreduce_async_")
grouped_allreduce: _Grouped = derive("grouped_allreduce")
grouped_allreduce_: _Grouped = derive("grouped_allreduce_")
grouped_allreduce_async: _Async = derive("grouped_allreduce_async")
grouped_allreduce_async_: _Async = derive("grouped_allreduce_async_")

allgather: _Single = derive("allgather")
allgather_async: _Async = derive("allgather_async")
grouped_allgather: _Grouped = derive("grouped_allgather")
grouped_allgather_async: _Async = derive("grouped_allgather_async")

broadcast: _Single = derive("broadcast")
broadcast_: _Single = derive("broadcast_")
broadcast_async: _Async = derive("broadcast_async")
broadcast_async_: _Async = derive("broadcast_async_")

alltoall: Callable[..., Any] = derive("alltoall")
alltoall_async: _Async = derive("alltoall_async")

reducescatter: _Single = derive("reducescatter")
reducescatter_async: _Async = derive("reducescatter_async")
grouped_reducescatter: _Grouped = derive("grouped_reducescatter")
grouped_reducescatter_async: _Async = derive("grouped_reducescatter_async")
