"""Runs that are too long or too large for every test run: `make soak`."""

import multiprocessing
import os
import random
import resource
import signal
from collections import deque
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support import drawn_deaths, models, mortal, same_bits
from tests.support.differential import compare
from tests.support.drawn import check, draw
from tests.support.programs import ROOT, python
from tests.support.ranks import Pool, Raised
from tests.support.resume import Leg, Program
from tests.support.transports import SIZE, on_hosts

pytestmark = pytest.mark.timeout(1800)


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def mixed_operations(rank, count):
    """Returns the resident memory after each tenth of them."""
    draw, samples, in_flight = random.Random(0), [], deque()
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    for step in range(1, count + 1):
        numel = draw.choice([1, 9, 300]) if draw.random() < 0.999 else 100_000
        kind, root, how = draw.randrange(7), step % SIZE, {"async_op": draw.random() < 0.5}
        got, whole = torch.full((numel,), rank), torch.full((SIZE * numel,), rank)
        if kind == 0:
            works, want = [dist.all_reduce(got, **how)], 6
        elif kind == 1:
            works, want = [dist.broadcast(got, root, **how)], root
        elif kind == 2:
            works, want = [dist.all_gather_into_tensor(whole, got, **how)], SIZE - 1
            got = whole
        elif kind == 3:
            works, want = [dist.reduce_scatter_tensor(got, whole, **how)], 6
        elif kind == 4:
            works, want = [dist.all_to_all_single(got := whole.clone(), whole, **how)], SIZE - 1
        elif kind == 5:
            works, want = [dist.isend(whole[:numel], after), dist.irecv(got, before)], before
        else:
            works, want = [dist.all_reduce(got, async_op=True).get_future()], 6
        in_flight.append((works, got, want))
        while len(in_flight) > (8 if step < count else 0):
            works, got, want = in_flight.popleft()
            for work in filter(None, works):
                work.wait()
            assert got[-1] == want
        if step % (count // 10) == 0:
            samples.append(resident_mib())
    return samples


@pytest.mark.parametrize(("hosts", "count"), [("aaaa", 1_000_000), ("aabb", 30_000)])
def test_memory_stays_flat_over_many_mixed_operations(hosts, count):
    with Pool(SIZE, env=on_hosts(hosts)) as pool:
        pool.start(mixed_operations, count)
        for samples in pool.outcomes(limit=1700, fail_fast=True):
            assert isinstance(samples, list), samples
            print("MiB:", *(f"{sample:.1f}" for sample in samples))
            # Allocators keep some freed memory for a while, so this compares the lows.
            assert min(samples[-3:]) < min(samples[2:5]) + 8


def huge_tensor(rank):
    tensor = torch.ones(2**31 + 77, dtype=torch.int8)
    tensor[-1] = 5 + rank
    dist.all_reduce(tensor)
    summed = int(tensor[:-1].min()), int(tensor[:-1].max()), int(tensor[-1])
    tensor[-1] = rank
    dist.broadcast(tensor, 1)
    shared = int(tensor[-1])
    tensor[-1] = rank
    dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
    return summed, shared, int(tensor[-1])


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_tensor_of_more_than_two_to_the_31_elements(hosts):
    with Pool(2, timeout=90, env=on_hosts(hosts)) as pool:
        assert pool.run(huge_tensor) == [((2, 2, 11), 1, 0)] * 2


@pytest.mark.parametrize("seed", range(8, 366))
def test_many_drawn_programs_do_what_they_do_under_ddp(pools, tmp_path, seed):
    if refusal := compare(pools, seed, tmp_path):
        pytest.skip(f"it does not run under ddp: {refusal[:150]}")


@pytest.mark.parametrize("seed", range(4, 504))
def test_many_drawn_resumes_are_exact_unless_the_manual_lists_them(resumes, seed):
    print(check(resumes, draw(seed)))


@pytest.mark.parametrize("seed", range(3, 203))
def test_many_drawn_programs_outlive_a_drawn_death(pools, tmp_path, seed):
    print(drawn_deaths.check(pools, seed, tmp_path))


class Counts(Program):
    """What the process holds whenever a run on fewer devices has taken three steps."""

    options, steps = {"max_epochs": 60, "limit_val_batches": 0}, 0

    def train_dataloader(self):
        return DataLoader(
            models.samples(84),
            2,
            num_workers=self.global_rank == 0,
            persistent_workers=self.global_rank == 0,
        )

    def on_train_start(self):
        self.steps = 0

    def on_before_backward(self, loss):
        pass

    def on_before_optimizer_step(self, optimizer):
        self.steps += 1
        comm = self.trainer.strategy.comm
        if self.steps == 4:
            held = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
            self.trace.append((*held, len(multiprocessing.active_children()), resident_mib()))
        if self.steps == 5 and comm.rank == comm.size - 1 > 0:
            os.kill(os.getpid(), signal.SIGKILL)


def test_twenty_deaths_leak_nothing(tmp_path):
    with Pool(21, timeout=120) as pool:
        pool.start(
            mortal.fit,
            Counts,
            Leg(21, strategy={"min_ranks": 1, "timeout": 120}),
            [tmp_path],
            None,
            1,
        )
        (result,) = pool.outcomes([0], limit=1500)
    assert not isinstance(result, Raised), result.trace
    print("Descriptors, threads, workers, MiB:", *result.trace, sep="\n")
    assert len(result.trace) == 21
    early, late = result.trace[2], result.trace[-2]
    # A rank holds a descriptor for each of its peers, of which there are 17 fewer.
    assert late[0] < early[0] - 12 and late[1:3] == early[1:3] and late[3] < early[3] + 16


@pytest.mark.parametrize("seed", range(2, 302))
def test_many_drawn_deterministic_runs_differ_in_no_bit(pools, tmp_path, seed):
    same_bits.check(pools, tmp_path, same_bits.draw(seed))


TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=3"


@pytest.mark.parametrize(("launcher", "job"), [("", "1"), (TORCHRUN, "0"), (TORCHRUN, "1 sharded")])
def test_a_rescue_of_2_gb_ends_before_the_launcher_ends_it(tmp_path, launcher, job):
    program = *launcher.split(), ROOT / "tests/apps/heavy.py", *job.split()
    output = python(*program, cwd=tmp_path, succeeds=False)
    assert "rescued step 1" in output, output[-4000:]
    (file,) = tmp_path.glob("rescue/*.ckpt")
    print(f"{file.stat().st_mtime - (tmp_path / 'killed').stat().st_mtime:.1f} s after the kill")
    assert file.stat().st_size > 2e9 and torch.load(file, mmap=True)["global_step"] == 1
    file.unlink()
