"""Steps take no page faults for the memory of their gradients."""

import ctypes
import resource

import torch
from torch import nn

from fusedcomm.backend.world import world_communicator
from fusedcomm.options import Options
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.reducer import heap
from tests.support.ranks import run_ranks

PAGES = 2048 * 2048 * 4 // resource.getpagesize()  # of one gradient


def faults_in_the_best_step(rank):
    for threshold in -1, -3:  # or whether freed memory goes back would be a matter of luck
        ctypes.CDLL(None).mallopt(threshold, 2**17)
    heap._room = 0  # which an earlier test may have raised before the fork
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048))
    parallel, counts = DataParallel(world_communicator(), model, Options()), []
    for _ in range(12):
        model.zero_grad()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        with parallel.reducing(True):
            model(torch.ones(2048)).sum().backward()
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)


def test_freed_gradients_stay_in_the_process():
    assert max(run_ranks(2, faults_in_the_best_step)) < PAGES / 10
