"""This process never initialises CUDA, since ranks are forked from it."""

import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MPI4PY_MPIABI="none")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # some imports ask whether there is a GPU

import pytest

from tests.cuda.machine import ON_GPU, build_emulation


@pytest.fixture(autouse=True)
def _emulation():
    if not ON_GPU:
        build_emulation()
