"""What happens to accuracy when ranks are added and nothing else is changed.

    python examples/adasum_scaling.py --plot docs/adasum.png

Each rank keeps its batch size and the run keeps its epochs, so more ranks take fewer steps.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fusedcomm

OPS = [fusedcomm.Average, fusedcomm.Sum, fusedcomm.Adasum]
BATCH = 8
TRAINING_IMAGES = 1408  # 11 steps of 16 ranks; the other 389 are the test set

# Each seed's test accuracy, by learning rate, op and number of ranks.
Results = dict[tuple[float, str, int], list[float]]


def train(
    data: tuple[Tensor, Tensor], op: fusedcomm.ReduceOp, rate: float, seed: int, epochs: int
) -> float:
    torch.manual_seed(seed)  # all ranks draw the same split, weights and order
    split = torch.randperm(len(data[0]))
    images, labels = data[0][split], data[1][split]
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    local = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    optimizer = fusedcomm.DistributedOptimizer(local, op=op)
    for _ in range(epochs):
        batches = torch.randperm(TRAINING_IMAGES).split(BATCH)
        steps = len(batches) // fusedcomm.size()
        for batch in batches[fusedcomm.rank() :: fusedcomm.size()][:steps]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    guesses = model(images[TRAINING_IMAGES:]).argmax(1)
    return float((guesses == labels[TRAINING_IMAGES:]).float().mean())


def run_rank(rank: int, size: int, folder: Path, args: argparse.Namespace) -> None:
    dist.init_process_group("fusedcomm", (folder / "store").as_uri(), rank=rank, world_size=size)
    fusedcomm.init()
    pixels, digits = load_digits(return_X_y=True)
    data = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    results = {
        (rate, op.name, size): [
            train(data, op, rate, seed, args.epochs) for seed in range(args.seeds)
        ]
        for rate, op in itertools.product(args.rates, OPS)
    }
    if rank == 0:
        torch.save(results, folder / "results")
    fusedcomm.shutdown()
    dist.destroy_process_group()


def plot(results: Results, args: argparse.Namespace) -> None:
    figure = Figure(figsize=(3.4 * len(args.rates), 3.4), layout="constrained")
    panels = figure.subplots(1, len(args.rates), sharey=True, squeeze=False)[0]
    for panel, rate in zip(panels, args.rates, strict=True):
        for op, marker in zip(OPS, "s^o", strict=True):
            runs = [results[rate, op.name, size] for size in args.ranks]
            panel.plot(args.ranks, list(map(statistics.mean, runs)), marker=marker, label=op.name)
            panel.fill_between(args.ranks, list(map(min, runs)), list(map(max, runs)), alpha=0.15)
        panel.set_xscale("log", base=2)
        panel.set_xticks(args.ranks, map(str, args.ranks))
        panel.set(title=f"learning rate {rate:g}", xlabel="ranks", ylim=(0, 1))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(f"test accuracy (mean and range of {args.seeds} seeds)", fontsize=9)
    panels[0].legend(loc="lower left")
    figure.savefig(args.plot, dpi=100)


def print_table(results: Results, args: argparse.Namespace) -> None:
    print("| Rate | Op |", " | ".join(map(str, args.ranks)), "|")
    print("|---" * (2 + len(args.ranks)) + "|")
    for rate, op in itertools.product(args.rates, OPS):
        means = (statistics.mean(results[rate, op.name, size]) for size in args.ranks)
        print(f"| {rate:g} | {op.name} |", " | ".join(f"{100 * m:.1f}" for m in means), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares Average, Sum and Adasum on 8x8 digits.")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.02, 0.06])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("adasum.png"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # loads what every forked rank would otherwise import
    results: Results = {}
    for size in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            mp.start_processes(run_rank, (size, Path(folder), args), size, start_method="fork")
            results |= torch.load(Path(folder) / "results")
    print_table(results, args)
    plot(results, args)


if __name__ == "__main__":
    main()
