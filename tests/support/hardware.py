"""Where the harnesses train: on the CPU, or under `make gpu-check` with all ranks on one card."""

import os

import torch

from benchmarks.launch import pose_as_another_host

ON_GPU = os.environ.get("FUSEDCOMM_TEST_GPU") == "1"


def hardware(rank, size):
    """On a rank: arguments for the Trainer, and for its strategy."""
    if not ON_GPU:
        return {"accelerator": "cpu", "devices": size}, {}
    if os.environ.get("FUSEDCOMM_CUDA_LINK") == "nccl":
        pose_as_another_host(rank)
    return {"accelerator": "cuda"}, {"parallel_devices": [torch.device("cuda", 0)] * size}
