"""Where the harness of resumes trains: on the CPU, or under `make gpu-check` on a GPU."""

import os

import torch

ON_GPU = os.environ.get("FUSEDCOMM_TEST_GPU") == "1"


def hardware(size):
    """On a rank, which uses its current card: arguments for the Trainer, and for its strategy."""
    if not ON_GPU:
        return {"accelerator": "cpu", "devices": size}, {}
    card = torch.device("cuda", torch.cuda.current_device())
    return {"accelerator": "cuda"}, {"parallel_devices": [card] * size}
