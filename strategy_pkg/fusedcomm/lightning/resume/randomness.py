"""The state of random number generators, in values that `weights_only=True` can load."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

State = dict[str, Any]


def capture(device: torch.device, generators: Sequence[torch.Generator] = ()) -> State:
    version, words, gaussian = random.getstate()
    numpy: Any = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": [version, torch.tensor(words, device="cpu"), gaussian],
        "numpy": [numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]],
        "generators": [generator.get_state() for generator in generators],
    }


def restore(state: State, device: torch.device, generators: Sequence[torch.Generator] = ()) -> None:
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved)


def branch(state: State, label: str) -> None:
    """Starts a stream that depends on the saved state and the label, and on nothing else."""
    digest = hashlib.sha256(state["torch"].numpy().tobytes() + label.encode()).digest()
    seed = int.from_bytes(digest[:4], "little")
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def rewound(state: State, generators: Sequence[torch.Generator]) -> Iterator[None]:
    cpu = torch.device("cpu")
    now = capture(cpu, generators)
    restore(state, cpu, generators)
    try:
        yield
    finally:
        restore(now, cpu, generators)
