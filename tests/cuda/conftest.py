"""This process never initialises CUDA, since ranks are forked from it."""

import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import pytest

from tests.cuda.machine import ON_GPU, build_emulation


@pytest.fixture(autouse=True)
def _emulation():
    if not ON_GPU:
        build_emulation()
