"""Where these tests run: on real GPUs under `make gpu-check`, and otherwise on an emulation.

The emulation is csrc/cuda compiled for the CPU, gloo in NCCL's place, and CPU tensors that pass for
CUDA tensors. It checks arithmetic, addresses and protocols, but not the order of streams.
"""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import fusedcomm
from fusedcomm.backend import work
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.transport import CudaTransport

ON_GPU = os.environ.get("FUSEDCOMM_TEST_GPU") == "1"
ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / f"emulation-{sys.implementation.cache_tag}"


@functools.cache
def build_emulation():
    import nanobind

    paths = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    subprocess.run(["cmake", "-S", ROOT / "tests/cuda/emulation", "-B", BUILD, *paths], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", "2"], check=True)


class LikeNccl(dist.ProcessGroupGloo):
    def allreduce(self, tensors, options):
        """On a copy: gloo's thread keeps its tensors a moment, and a bucket would seem in use."""
        super().allreduce([total := tensors[0].clone()], options).wait()
        tensors[0].copy_(total)


def take_device(card=0, variant="plain"):
    """Once in a process, before it joins a group. Ranks with the same `card` share a GPU."""
    if ON_GPU:
        torch.cuda.set_device(card)
        return torch.device("cuda", card)
    (path,) = (BUILD / variant).glob("_cuda*.so")
    spec = importlib.util.spec_from_file_location("fusedcomm._cuda", path)
    fusedcomm._cuda = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fusedcomm._cuda)
    system.has_devices = lambda: True
    # The library's own messages are bytes and int64, and stay on the host.
    system.holds = lambda tensor: tensor.dtype not in (torch.uint8, torch.int64)
    system.card = lambda device: str(card)
    system.new_stream = lambda device: torch.cpu.Stream()
    system.stream_handle_reader = lambda device: lambda: 0
    system.keep_for = lambda stream, tensor: None
    system.queue = lambda device: contextlib.nullcontext((0, 0))
    system.nccl_group = LikeNccl
    CudaTransport.try_now = lambda *_: False  # the core would take them for what they are
    work.Future = lambda devices: torch.futures.Future()
    return torch.device("cpu")


def cards_for(link, size):
    """Each rank's card, such that ranks choose this link. None if there are too few GPUs."""
    if link != "NCCL":
        return [0] * size
    return list(range(size)) if not ON_GPU or torch.cuda.device_count() >= size else None
