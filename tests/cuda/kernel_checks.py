"""The device kernels against the CPU's. A program, so that a sanitizer can run it.

Every array ends where its allocation does, so an access beyond it is caught.
"""

import math
import sys

import torch

from fusedcomm import _core
from fusedcomm.comm.convert import convert
from fusedcomm.comm.cuda.kernels import CONVERSIONS, FLOATS, NativeKernels
from fusedcomm.comm.cuda.self_test import kernel_problem
from fusedcomm.comm.cuda.shard import Shard
from fusedcomm.comm.native import DTYPE_CODES
from fusedcomm.comm.native import kernels as cpu_kernels
from tests.cuda.machine import take_device

COUNTS = [0, 1, 7, 8, 9, 4095, 4096, 4097, 8192, 0, 16_385]


def assert_same(got, want):
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


def shifted(values, device, shift):
    """A copy that starts `shift` elements into its allocation."""
    return values.new_empty(len(values) + shift, device=device)[shift:].copy_(values)


def check_convert(kernels, device, counts, to, of, shifts, scale):
    sources = [(torch.randn(count) * 100).to(of) for count in counts]
    for number, source in enumerate(sources):
        if number % 4:
            source[-1:] = (math.nan, -math.inf, 60_000)[number % 4 - 1]
        source[1:2] = 1e-7  # a denormal in float16
    want = [torch.empty(count, dtype=to) for count in counts]
    finite = [convert(*pair, scale) for pair in zip(want, sources, strict=True)]
    given = [shifted(source, device, shifts[0]) for source in sources]
    given[5], finite[5] = None, True
    want[5].zero_()
    got = [shifted(torch.ones_like(values), device, shifts[1]) for values in want]
    flags = torch.zeros(len(counts), dtype=torch.int32, device=device)
    kernels.convert(got, given, scale, flags)
    assert_same(torch.cat(got), torch.cat(want))
    assert flags.tolist() == [int(not each) for each in finite]


def check_bytes(kernels, device, shift):
    sources = [torch.randint(0, 256, (count,), dtype=torch.uint8) for count in COUNTS]
    got = [shifted(torch.zeros_like(source), device, shift) for source in sources]
    kernels.convert(got, [source.to(device, copy=True) for source in sources])
    assert_same(torch.cat(got), torch.cat(sources))


def check_reduce(kernels, device, dtype, op, count, shift):
    if dtype.is_floating_point:
        rows = (torch.randn(3, count) * 9).to(dtype)
        rows[1, :1] = math.nan
    else:
        rows = torch.randint(-(2**31), 2**31, (3, count), dtype=dtype)
    want = torch.empty_like(rows[0])
    addresses, code = [row.data_ptr() for row in rows], DTYPE_CODES[dtype]
    _core.fold(cpu_kernels(), want.data_ptr(), addresses, want.nbytes, code, _core.OPS[op])
    sources = [shifted(row, device, shift * rank) for rank, row in enumerate(rows)]
    kernels.reduce(sources[0], [source.data_ptr() for source in sources], op)
    assert_same(sources[0], want)


def check_adasum(kernels, device, dtype, inputs):
    """One process plays every rank."""
    counts = [5, 0, 17_000 * inputs if inputs == 2 else 900, 64]
    tensors = [(torch.randn(inputs, count) + 0.5).to(dtype) for count in counts]
    tensors[-1][0] = 0
    shards = [Shard(counts, rank, inputs, device) for rank in range(inputs)]
    whole = torch.zeros(inputs, inputs * shards[0].columns, dtype=dtype)
    for at, tensor in zip(shards[0].offsets, tensors, strict=True):
        whole[:, at : at + tensor.shape[1]] = tensor
    levels, width = [part.contiguous().to(device) for part in whole.chunk(inputs, 1)], 1
    while width < inputs:
        pairs = list(zip(shards, levels, strict=True))
        sums = torch.stack([kernels.measure(*pair, inputs, width) for pair in pairs])
        shape = (len(levels[0]) + 1) // 2, shards[0].columns
        next_dtype = dtype if 2 * width >= inputs else torch.float64
        levels = [torch.empty(shape, dtype=next_dtype, device=device) for _ in pairs]
        for pair, target in zip(pairs, levels, strict=True):
            kernels.combine(*pair, inputs, width, sums, target)
        width *= 2
    got = torch.cat(levels, 1)[0].cpu()
    cpu_kernels().adasum(tensors, inputs, lambda sums: [sums])
    for at, tensor in zip(shards[0].offsets, tensors, strict=True):
        near = torch.finfo(dtype).eps
        torch.testing.assert_close(got[at : at + tensor.shape[1]], tensor[0], rtol=near, atol=near)


def main(variant="plain"):
    device, kernels = take_device(variant=variant, queued=False), NativeKernels()
    torch.manual_seed(0)
    assert kernel_problem(device) == ""
    for to, of in CONVERSIONS:
        for shifts, scale in ((0, 0), 1.0), ((0, 0), 1.7), ((1, 0), 0.25), ((0, 3), 1.0):
            check_convert(kernels, device, COUNTS, to, of, shifts, scale)
    many = torch.randint(0, 20, (2100,)).tolist()
    check_convert(kernels, device, many, torch.float16, torch.float32, (0, 0), 2.0)
    for shift in 0, 5:
        check_bytes(kernels, device, shift)
    for dtype in *FLOATS, torch.int32, torch.int64:
        for op in ["sum", "product", "min", "max"] + ["average"] * dtype.is_floating_point:
            for count, shift in (0, 0), (3, 0), (2051, 0), (300, 1):
                check_reduce(kernels, device, dtype, op, count, shift)
    for dtype, inputs in (torch.float32, 2), (torch.float16, 3), (torch.bfloat16, 5):
        check_adasum(kernels, device, dtype, inputs)
    print("The kernels match the CPU's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
