"""A plain PyTorch loop as one writes it for Horovod. Only the import of `hvd` differs.

torchrun --nproc-per-node 2 examples/horovod_style.py
mpirun -np 2 python examples/horovod_style.py --adasum
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fusedcomm.horovod as hvd

TEST_IMAGES = 360


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network on 8x8 digits.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--adasum", action="store_true")
    args = parser.parse_args()

    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    train = TensorDataset(images[TEST_IMAGES:], labels[TEST_IMAGES:])
    sampler: DistributedSampler[int] = DistributedSampler(train, hvd.size(), hvd.rank())
    loader = DataLoader(train, batch_size=16, sampler=sampler)
    mine = slice(hvd.rank(), TEST_IMAGES, hvd.size())

    model = nn.Sequential(nn.Linear(64, 64), hvd.SyncBatchNorm(64), nn.ReLU(), nn.Linear(64, 10))
    rate = 0.02 if args.adasum else 0.02 * hvd.size()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9),
        named_parameters=model.named_parameters(),
        op=hvd.Adasum if args.adasum else hvd.Average,
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for batch, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), targets).backward()
            optimizer.step()
        model.eval()
        right = (model(images[mine]).argmax(1) == labels[mine]).sum()
        accuracy = hvd.allreduce(right, name="right answers", op=hvd.Sum) / TEST_IMAGES
        if hvd.rank() == 0:
            print(f"epoch {epoch} on {hvd.size()} ranks: test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
