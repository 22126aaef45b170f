"""What the native core needs of a tensor: a dtype that it knows, and plain memory on the host."""

import os
import warnings
from functools import cache

import torch
from torch import Tensor

from fusedcomm import _core
from fusedcomm._core import addressable
from fusedcomm.comm.call import Call

DTYPE_CODES = {getattr(torch, name): c for name, c in _core.DTYPES.items() if name != "opaque8"}
DTYPE_CODES |= {
    dtype: _core.DTYPES["opaque8"]
    for name, dtype in vars(torch).items()
    if name.startswith(("float8_", "float4_"))
}

_NO_ROCM = (
    "fusedcomm has no link between AMD GPUs, so their tensors go through host memory, which is "
    "slow. torch's 'nccl' backend and Lightning's 'ddp' use RCCL."
)


@cache
def kernels() -> _core.Kernels:
    return _core.select_kernels(os.environ.get("FUSEDCOMM_KERNELS", "").strip().lower())


class Borrowed(list[Tensor]):
    """The tensors of one call, kept alive while the core holds their addresses.

    One that is not addressable, such as a CUDA tensor, is replaced by a copy on the host.
    """

    copies: tuple[tuple[Tensor, Tensor], ...] = ()

    def borrow(self, call: Call) -> Call:
        """The same call, on tensors that the core can take."""
        if call.ballot is None:
            return call.mapped(self._keep)
        self.append(call.ballot)
        return call

    def _keep(self, tensor: Tensor, written: bool) -> Tensor:
        kept = tensor if addressable(tensor) else self._host_copy(tensor, written)
        self.append(kept)
        return kept

    def _host_copy(self, tensor: Tensor, written: bool) -> Tensor:
        if tensor.layout is not torch.strided or tensor.dtype not in DTYPE_CODES or tensor.is_meta:
            raise ValueError(
                f"cannot send a {tensor.layout} tensor of {tensor.dtype} on device {tensor.device}"
            )
        if torch.version.hip and not tensor.is_cpu:
            warnings.warn(_NO_ROCM, RuntimeWarning, stacklevel=1)
        with torch.inference_mode():
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        if written:
            self.copies += ((tensor, copy),)
        return copy

    def write_back(self) -> None:
        for tensor, copy in self.copies:
            with torch.inference_mode():
                tensor.copy_(copy)
        self.copies = ()
