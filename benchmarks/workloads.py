"""The models whose training steps are timed, each with one rank's batch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from examples.cnn import DigitsCNN

Workload = tuple[nn.Module, Tensor, Callable[[Any], Tensor]]  # network, batch, loss of its output


def _mean_square(output: Tensor) -> Tensor:
    return (output - 1).square().mean()


def mlp(*widths: int) -> Workload:
    pairs = pairwise(widths)
    layers = [part for pair in pairs for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]), torch.randn(32, widths[0]), _mean_square


def transformer() -> Workload:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers), torch.randn(4, 32, 256), _mean_square


def cnn() -> Workload:
    return DigitsCNN().layers, torch.rand(16, 1, 8, 8), _mean_square


def tiny() -> Workload:
    """A step of this is nothing but the latency of its calls."""
    layers = nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers), torch.randn(16, 32), _mean_square


def gpt2() -> Workload:
    from examples.gpt2 import LanguageModel, Text

    name = "distilbert/distilgpt2"
    pieces = Text(str(Path(__file__).parents[1] / "LICENSE"), name).train_set
    tokens = torch.cat(pieces)[:128].view(2, 64)
    network = LanguageModel(name).network
    return (
        network,
        tokens,
        lambda output: network.loss_function(output.logits, tokens, output.logits.size(-1)),
    )


def resnet50_sizes() -> list[int]:
    """The number of elements in each of ResNet-50's 161 parameters."""
    sizes, channels = [64 * 3 * 49, 64, 64], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            convolutions = [(channels, width), (9 * width, width), (width, 4 * width)]
            convolutions += [(channels, 4 * width)] * (block == 0)
            sizes += [
                n for inputs, outputs in convolutions for n in (inputs * outputs, outputs, outputs)
            ]
            channels = 4 * width
    return [*sizes, 2048 * 1000, 1000]


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "mlp": partial(mlp, 784, 2048, 2048, 10),
    "transformer": transformer,
    "cnn": cnn,
    "tiny": tiny,
    "gpt2": gpt2,
    # How the overhead grows: ten times the parameters, and ten times the tensors.
    "base": partial(mlp, *[256] * 11),
    "parameters x10": partial(mlp, *[810] * 11),
    "tensors x10": partial(mlp, *[81] * 101),
}
# A case is a workload's name, with any of these after it: "mlp+bf16".
SETTINGS: dict[str, dict[str, Any]] = {
    "bf16": {"precision": "bf16-mixed"},
    "accumulated": {"accumulate_grad_batches": 4},
}


def read_case(case: str) -> tuple[Callable[[], Workload], dict[str, Any]]:
    """The workload, and its arguments for the Trainer."""
    name, *settings = case.split("+")
    if name not in WORKLOADS or not SETTINGS.keys() >= set(settings):
        raise ValueError(f"{case!r} is not one of {[*WORKLOADS]}, and +any of {[*SETTINGS]}")
    return WORKLOADS[name], {k: v for each in settings for k, v in SETTINGS[each].items()}


def batches_for(steps: int, batch: Tensor, settings: dict[str, Any]) -> Tensor:
    """With one more, whose start ends the last step."""
    return batch.expand(steps * settings.get("accumulate_grad_batches", 1) + 1, *batch.shape)
