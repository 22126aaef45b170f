"""Our kernels are used on a device only after they have matched torch's operations there."""

import math
from functools import reduce

import torch
from torch import Tensor

from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import CONVERSIONS, FLOATS, NativeKernels, TorchKernels
from fusedcomm.comm.cuda.shard import Shard
from fusedcomm.comm.native import DTYPE_CODES

_COUNTS = [20_003, 0, 1, 300]  # the first spans tiles, and leaves the others unaligned

_chosen: dict[torch.device, tuple[TorchKernels, str]] = {}


def kernels_for(device: torch.device) -> TorchKernels:
    return _choose(device)[0]


def kernel_problem(device: torch.device) -> str:
    """Why our kernels are not in use on this device, or nothing."""
    return _choose(device)[1]


def give_up_kernels(device: torch.device, problem: str) -> None:
    _chosen[device] = TorchKernels(), problem


def _choose(device: torch.device) -> tuple[TorchKernels, str]:
    if device not in _chosen:
        try:
            ours = NativeKernels()
            with torch.inference_mode():
                _check_convert(ours, device)
                _check_bucket(ours, device)
                _check_reduce(ours, device)
                _check_adasum(ours, device)
            _chosen[device] = ours, ""
        except ImportError as error:
            give_up_kernels(device, f"they were not built, which needs nvcc: {error}")
        except RuntimeError as error:
            give_up_kernels(device, str(error))
    return _chosen[device]


def _noise(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # which leaves the user's random state alone
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return system.upload(values.to(dtype), device)


def _require_same(kernel: str, got: Tensor, want: Tensor, tolerance: float = 0.0) -> None:
    # Compared on the host, so that the test does not load yet more of torch's device code.
    if not torch.allclose(got.cpu().double(), want.cpu().double(), tolerance, tolerance):
        raise RuntimeError(f"the {kernel} kernel gave a wrong {str(got.dtype)[6:]} result")


def _check_convert(ours: NativeKernels, device: torch.device) -> None:
    # The many copies take the kernel with the long table.
    cases = [(pair, _COUNTS, 0.5) for pair in CONVERSIONS]
    cases += [((torch.float16, torch.float32), [3] * 130, 0.5), ((torch.int16,) * 2, _COUNTS, 1)]
    for (to, of), counts, scale in cases:
        sources = _noise(device, of, sum(counts)).split(counts)
        if of.is_floating_point:
            sources[-1][-1:].fill_(math.inf)
        results = []
        for kernels in ours, TorchKernels():
            flat = torch.ones(sum(counts) + 5, dtype=to, device=device)
            flags = torch.zeros(len(counts) + 1, dtype=torch.int32, device=device)
            targets = flat.split([*counts, 5])
            kernels.convert(targets, [*sources, None], scale, None if scale == 1 else flags)
            results.append((flat, flags))
        for got, want in zip(*results, strict=True):
            _require_same("pack", got, want)


def _check_bucket(ours: NativeKernels, device: torch.device) -> None:
    given = _noise(device, torch.float32, sum(_COUNTS))
    flat, back = torch.zeros_like(given), torch.zeros_like(given)
    bucket = ours.module.Bucket([*flat.split(_COUNTS)], DTYPE_CODES[torch.float32])
    with system.queue(device) as queue:
        bucket.pack(queue, [*given.split(_COUNTS)], 0.5, 0)
        bucket.unpack(queue, [*back.split(_COUNTS)], 2.0)
    _require_same("bucket", back, given)


def _check_reduce(ours: NativeKernels, device: torch.device) -> None:
    for dtype in (*FLOATS, torch.int32, torch.int64):
        rows = _noise(device, dtype, 3, 4096)[:, :4091]
        got = torch.empty_like(rows[0])
        ours.reduce(got, [row.data_ptr() for row in rows], "sum")
        wide = rows.to(torch.float32) if dtype.itemsize == 2 else rows
        _require_same("reduce", got, reduce(torch.add, wide).to(dtype))


def _check_adasum(ours: NativeKernels, device: torch.device) -> None:
    inputs, theirs = 3, TorchKernels()
    shard = Shard(_COUNTS, 0, 1, device)
    for dtype in FLOATS:
        rows = _noise(device, dtype, inputs, shard.columns)
        sums = theirs.measure(shard, rows, inputs, 1)
        _require_same("Adasum", ours.measure(shard, rows, inputs, 1), sums, 1e-9)
        got, want = rows.new_zeros(2, 2, shard.columns)
        for kernels, target in (ours, got), (theirs, want):
            kernels.combine(shard, rows, inputs, 1, torch.stack([sums] * inputs), target)
        _require_same("Adasum", got, want, 4 * torch.finfo(dtype).eps)
