"""Collectives on device tensors over every link, against gloo or a formula, and their failures."""

import itertools
import os
import sys
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fusedcomm import CommError
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm.cuda import ipc, nccl, system
from fusedcomm.comm.cuda.kernels import NativeKernels
from fusedcomm.comm.cuda.self_test import kernel_problem
from tests.comm.test_adasum import assert_near, extended, tree
from tests.cuda.machine import ON_GPU, allow_nccl, cards_for, occupy, take_device
from tests.support.operations import KINDS, Operation
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.transports import on_hosts

NCCL, IPC, PINNED = "NCCL", "CUDA IPC", "pinned host memory"
emulated = pytest.mark.skipif(ON_GPU, reason="breaks a part of the emulation")


def on_link(link, size, body, prepare=None, run=run_ranks, cards=None, wish=None, **options):
    """`body(rank, device)` on new ranks. `prepare(rank)` runs before they join."""
    cards = cards or cards_for(link, size)

    def joined(rank):
        os.environ["FUSEDCOMM_CUDA_LINK"] = wish or ("host" if link == PINNED else "auto")
        if link == NCCL:
            allow_nccl(rank, cards)
        device = take_device(cards[rank])
        ipc.SLOT_BYTES = 2**16  # so that most calls take several rounds
        if prepare:
            prepare(rank)
        dist.init_process_group("fusedcomm", timeout=timedelta(seconds=60))
        return body(rank, device)

    return run(size, joined, backend=None, **options)


def finish(link):
    assert world_communicator().describe().endswith(link)
    dist.barrier()
    dist.destroy_process_group()


class OnDevice(Operation):
    def __init__(self, seed, device):
        super().__init__(seed, dist.group.WORLD)
        self.device = device

    def _new(self, rows=None):
        values = super()._new(rows)
        moved = torch.empty_strided(
            values.shape, values.stride(), dtype=values.dtype, device=self.device
        )
        return moved.copy_(values)


def conform(device):
    warnings.simplefilter("ignore", FutureWarning)
    gloo, kinds = dist.new_group(backend="gloo"), set()
    possible = set(KINDS) - ({"ring"} if gloo.size() == 1 else set())
    for first in range(0, 160 if ON_GPU else 56, 8):
        seeds = [s for s in range(first, first + 8) if Operation(s, gloo).kind in possible]
        ours = [OnDevice(seed, device) for seed in seeds]
        in_flight = [operation.start() for operation in ours]
        for seed, operation, wait in reversed([*zip(seeds, ours, in_flight, strict=True)]):
            got, want = wait(), Operation(seed, gloo, reference=True).start()()
            torch.testing.assert_close(
                got, want, rtol=0, atol=0, check_device=False, msg=f"{operation.kind} {seed}"
            )
            kinds.add(operation.kind)
    assert kinds == possible


def mix_dtypes(rank, device):
    comm, size = world_communicator(), dist.get_world_size()
    dtypes = torch.float16, torch.float64, torch.complex64, torch.float16
    tensors = [torch.full((n,), rank, dtype=d, device=device) for n, d in enumerate(dtypes, 3)]
    comm.allreduce(tensors, "average")
    assert all(tensor.eq((size - 1) / 2).all() for tensor in tensors)
    dtypes = torch.bool, torch.float64, torch.int16
    tensors = [torch.tensor(rank == size - 1, dtype=dtype, device=device) for dtype in dtypes]
    comm.broadcast(tensors, size - 1)
    assert all(tensor.item() == 1 for tensor in tensors)
    short, on_host = torch.tensor([1 << rank], dtype=torch.int16, device=device), torch.tensor([1])
    comm.allreduce([short], "bor")
    comm.allreduce([on_host])
    assert short.item() == 2**size - 1 and on_host.item() == size
    with pytest.raises(ValueError, match=f"rank {rank}.* expanded"):
        comm.allreduce([torch.ones(1, device=device).expand(3)])


def follow_adasums_definition(rank, device):
    generator, size = torch.Generator().manual_seed(0), dist.get_world_size()
    shapes = [(1, torch.float32), (50_001, torch.float32), (77, torch.bfloat16), (9, torch.float32)]
    matrices = [(torch.randn(size, n, generator=generator) + 1).to(dtype) for n, dtype in shapes]
    matrices[-1][0] = 0
    tensors = [matrix[rank].to(device, copy=True) for matrix in matrices]
    world_communicator().allreduce(tensors, "adasum")
    for tensor, matrix in zip(tensors, matrices, strict=True):
        assert_near(tensor.cpu(), tree(extended(matrix)), 2)
    return [tensor.tolist() for tensor in tensors]


def order_streams(rank, device):
    """Inputs are still being made, on a side stream, and their memory is wanted again at once."""
    size, streams = dist.get_world_size(), system.streams(device)
    values = torch.full((2**12,), rank + 1.0, device=device)
    for blocking in False, True:
        source, total = torch.zeros_like(values), torch.zeros_like(values)
        gathered = torch.zeros(size, len(values), device=device)
        streams.synchronize(device)
        with streams.stream(streams.Stream(device)):
            occupy(0.1)
            NativeKernels().convert([source, total], [values, values])
            works = [dist.all_reduce(total, async_op=not blocking)]
            works += [dist.all_gather(list(gathered), source, async_op=not blocking)]
            del source
            if ON_GPU:
                torch.full_like(values, -1)
            for work in filter(None, works):
                (work.get_future() if ON_GPU else work).wait()
            assert gathered.mean(1).tolist() == list(range(1, size + 1))
            assert total.eq(size * (size + 1) / 2).all()
    # A call follows the one before, although nobody has waited for that one.
    comm, first, second = world_communicator(), torch.ones_like(values), torch.ones_like(values)
    comm.allreduce([first], blocking=False)
    comm.allreduce([first, second], blocking=False).wait()
    assert first.eq(size**2).all() and second.eq(size).all()


LAYOUTS = [(NCCL, 3), (NCCL, 1), (IPC, 3), (PINNED, 3)]
if ON_GPU and (COUNT := torch.cuda.device_count()) not in (1, 3):
    LAYOUTS.append((NCCL, COUNT))


@pytest.mark.parametrize(("link", "size"), LAYOUTS)
def test_every_collective_gives_what_gloo_or_its_definition_does(link, size):
    def body(rank, device):
        assert kernel_problem(device) == ""
        mix_dtypes(rank, device)
        combined = follow_adasums_definition(rank, device)
        order_streams(rank, device)
        if not ON_GPU:
            system.holds = lambda tensor: True
        conform(device)
        finish(link)
        return combined

    first, *others = on_link(link, size, body)
    assert all(other == first for other in others)


@pytest.mark.parametrize("link", [NCCL, IPC, PINNED])
def test_an_average_of_equal_values_is_that_value_however_small_or_large(link):
    cases = {
        torch.float16: [2.0**-24, 7, 65504],
        torch.bfloat16: [1, 3, 5],
        torch.float32: [1, 7, 9],
    }

    def body(rank, device):
        comm = world_communicator()
        for (dtype, values), times in itertools.product(cases.items(), [1, 8]):
            want = torch.tensor(values * times, dtype=dtype, device=device)
            whole, part = want.clone(), torch.zeros_like(want)
            comm.allreduce([whole], "average")
            comm.reduce_scatter([part], [[want.clone()] for _ in range(3)], "average")
            assert whole.tolist() == part.tolist() == want.tolist()
        finish(link)

    on_link(link, 3, body)


def sum_and_warnings(rank, device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for comm in world_communicator(), world_communicator().new_channel():
            tensor = torch.full((5,), rank + 1.0, device=device)
            comm.allreduce([tensor])
            assert tensor.eq(3).all()
        follow_adasums_definition(rank, device)
    return comm.describe(), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("link", [NCCL, PINNED])
def test_ranks_may_be_on_several_hosts(link):
    for described, said in on_link(link, 2, sum_and_warnings, env=on_hosts("ab")):
        assert "gloo" in described and described.endswith(link) and not said


def test_ipc_between_cards_is_used_only_on_request():
    if (cards := cards_for(NCCL, 2)) != [0, 1]:
        pytest.skip("needs 2 GPUs")
    peers = not ON_GPU or run_ranks(1, lambda _: torch.cuda.can_device_access_peer(0, 1))[0]
    for link, wish in [(NCCL, "auto"), (IPC, "ipc")][: 1 + peers]:
        described, said = on_link(link, 2, sum_and_warnings, cards=cards, wish=wish)[0]
        assert described.endswith(link) and not said


def lose_kernels(rank):
    if rank == 1:
        vars(sys.modules["fusedcomm"]).pop("_cuda", None)
        sys.modules["fusedcomm._cuda"] = None


def spoil_kernels(rank):
    if rank == 1:
        NativeKernels.reduce = lambda self, target, sources, op: target.zero_()


def spoil_handles(rank):
    if rank == 1:
        gather = ipc.allgather_bytes
        ipc.allgather_bytes = lambda *arguments: [b"" for _ in gather(*arguments)]


def spoil_reads(rank):
    if rank == 1:
        ipc.IpcLink._read = lambda self, reads: None


def spoil_nccl(rank):
    def refuse(*_):
        raise RuntimeError("no NCCL here")

    nccl.new_nccl_group = refuse


def strand_a_peer(rank):
    def write(self, flat):
        if rank == 0:
            time.sleep(100)
        raise RuntimeError("out of memory")

    ipc.IpcLink.allgather = write


@pytest.mark.parametrize(
    ("link", "fault", "fallback", "words"),
    [
        (NCCL, lose_kernels, NCCL, "kernels cannot be used on rank 1 (they were not built"),
        (IPC, spoil_kernels, PINNED, "on rank 1 (the reduce kernel gave a wrong"),
        (IPC, spoil_reads, PINNED, "IPC cannot be used on rank 1 (its self-test"),
        (IPC, strand_a_peer, PINNED, "IPC cannot be used on rank 1 (out of memory)"),
        (IPC, spoil_handles, PINNED, "this is not an IPC handle"),
        (NCCL, spoil_nccl, PINNED, "NCCL cannot be used on ranks 0-1 (no NCCL here)"),
    ],
)
def test_all_ranks_fall_back_with_one_warning(link, fault, fallback, words):
    if fault is spoil_nccl and cards_for(NCCL, 2) != [0, 1]:
        pytest.skip("needs 2 GPUs")
    results = on_link(link, 2, sum_and_warnings, fault)
    assert all(described.endswith(fallback) for described, _ in results)
    (said,) = (message for _, messages in results for message in messages)
    assert words in said


@pytest.mark.parametrize("warm", [False, True])
def test_a_cpu_tensor_against_a_cuda_tensor_is_named(warm):
    def body(rank, device):
        if warm:
            dist.all_reduce(torch.ones(1, device=device))
        if rank == 1:
            device, system.holds = "cpu", lambda tensor: False
        dist.all_reduce(torch.ones(4, device=device))

    for outcome in on_link(IPC, 2, body, run=rank_outcomes):
        assert outcome.kind == "CommError"
        assert "on cuda" in outcome.message and "rank 1" in outcome.message


@pytest.mark.parametrize("link", [IPC, NCCL])
def test_a_peers_death_is_named(link):
    def body(rank, device):
        dist.all_reduce(tensor := torch.ones(4, device=device))
        tensor.tolist()
        dist.barrier()
        if rank == 1:
            os._exit(1)
        with pytest.raises(CommError, match=r"[Rr]ank 1"):
            dist.all_reduce(tensor)
        return "raised"

    assert on_link(link, 2, body, run=rank_outcomes)[0] == "raised"


def test_a_demand_for_nccl_is_never_met_with_another_link():
    for outcome in on_link(NCCL, 2, sum_and_warnings, spoil_nccl, rank_outcomes, wish="nccl"):
        assert "is 'nccl', but NCCL cannot be used on ranks 0-1 (no NCCL here)" in outcome.message


@emulated
def test_tensors_on_an_amd_gpu_are_said_to_go_through_the_host():
    def body(rank):
        torch.version.hip, torch.Tensor.is_cpu = "6.4", False
        with pytest.warns(RuntimeWarning, match="AMD GPUs, so their tensors go through host"):
            dist.all_reduce(torch._neg_view(torch.ones(1)))  # which the core cannot address either

    run_ranks(1, body)


def test_an_unknown_link_is_refused():
    outcomes = on_link(IPC, 2, sum_and_warnings, run=rank_outcomes, wish="nvlink")
    assert all("FUSEDCOMM_CUDA_LINK is 'nvlink' on rank 0" in each.message for each in outcomes)
