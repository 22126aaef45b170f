"""Where these tests run: on real GPUs under `make gpu-check`, and otherwise on an emulation.

The emulation is csrc/cuda compiled for the CPU, the streams of streams.py, the NCCL of nccl.py, and
CPU tensors that pass for CUDA tensors.
"""

import contextlib
import faulthandler
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock

import fusedcomm
from benchmarks.launch import pose_as_another_host
from fusedcomm.backend import work
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.transport import CudaTransport
from fusedcomm.comm.host import HostTransport
from fusedcomm.comm.network.transport import NetworkTransport
from tests.cuda import needs, streams
from tests.cuda.nccl import LikeNccl
from tests.support.hardware import ON_GPU

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / f"emulation-{sys.implementation.cache_tag}"


@functools.cache
def build_emulation():
    import nanobind

    paths = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    source = ROOT / "tests/cuda/emulation"
    with FileLock(BUILD / "lock"):  # pytest's workers share the folder
        subprocess.run(["cmake", "-S", source, "-B", BUILD, *paths], check=True)
        subprocess.run(["cmake", "--build", BUILD, "--parallel", "2"], check=True)


def take_device(card=0, variant="plain", queued=True):
    """Once in a process, before it joins a group. Ranks with the same `card` share a GPU.

    Unless work is `queued`, the emulation runs each kernel at once.
    """
    if ON_GPU:
        # A rank that hangs is killed without a word, so it shows its stacks before any timeout.
        faulthandler.dump_traceback_later(45, file=sys.__stderr__)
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
    system.streams = lambda device: streams
    system.new_stream = streams.Stream
    system.stream_handle_reader = lambda device: lambda: streams.current_stream().handle
    system.keep_for = lambda stream, tensor: None
    system.prepare_watcher = lambda device: None
    system.queue = lambda device: contextlib.nullcontext((0, streams.current_stream().handle))
    dist.is_nccl_available, dist.ProcessGroupNCCL = lambda: True, LikeNccl
    work.Future = lambda devices: torch.futures.Future()
    CudaTransport.try_now = lambda *_: False  # the core would take them for what they are
    for transport in HostTransport, NetworkTransport:
        transport.start = _after_the_copy_to_the_host(transport.start)
    if queued:
        streams.install(str(path), seed=int(os.environ.get("RANK", 0)))
    return torch.device("cpu")


def _after_the_copy_to_the_host(start):
    def staged(transport, call, blocking):
        if (call.ballot is None and "cuda" in call.label) or call.kind in ("send", "recv"):
            streams.current_stream().synchronize()
        return start(transport, call, blocking)

    return staged


def occupy(seconds):
    """Keeps the current stream busy."""
    torch.cuda._sleep(int(seconds * 2e9)) if ON_GPU else streams.occupy(seconds)


def cards_for(link, size):
    """Each rank's card; see `allow_nccl`. It skips the test if the machine cannot have the link."""
    if link != "NCCL":
        if link == "CUDA IPC":
            require_kernels()
        return [0] * size
    if not ON_GPU:
        return list(range(size))
    if reason := needs.nccl(size):
        pytest.skip(reason)
    return needs.nccl_cards(size)


def require_kernels():
    if ON_GPU and (reason := needs.kernels()):
        pytest.skip(reason)


def allow_nccl(rank, cards):
    if len(set(cards)) < len(cards):
        pose_as_another_host(rank)
