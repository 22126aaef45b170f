"""Resumes on other data than before, and on data that cannot be read twice."""

import itertools

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from fusedcomm import FusedCommStrategy
from tests.models import Net, samples


class Notes(Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += [(self.current_epoch, int(index)) for index in batch[2]]
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        steps = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
        return [optimizer], [{"scheduler": steps, "interval": "step"}]


def leg(folder, size, loader, keeps=True, **options):
    """Goes on from the previous leg's file, if there is one."""
    model, path = Notes(), folder / "saved.ckpt"
    strategy = FusedCommStrategy(keep_global_batch=keeps)
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", devices=size, default_root_dir=folder, **options
    )
    trainer.fit(model, loader, ckpt_path=path if path.exists() else None)
    trainer.save_checkpoint(path)
    return model


def with_more_data(rank, folder):
    leg(folder, 2, DataLoader(samples(64), 4), max_epochs=2)
    model = leg(folder, 2, DataLoader(samples(256), 4), max_epochs=4)
    return model.lr_schedulers().last_epoch, model.trainer.optimizers[0].param_groups[0]["lr"]


def test_more_data_leaves_a_schedule_its_pace(pools, tmp_path):
    assert pools(2).run(with_more_data, tmp_path) == [(80, 0.1 / 2**8)] * 2


def with_a_subset(rank, folder, size, options):
    pl.seed_everything(1)
    loader = DataLoader(samples(48), 4, sampler=SubsetRandomSampler(range(48)))
    return leg(folder, size, loader, keeps=False, **options).seen


def test_with_another_global_batch_every_epoch_holds_each_sample_once(pools, tmp_path):
    seen = pools(2).run(with_a_subset, tmp_path, 2, {"max_steps": 9})
    seen += pools(3).run(with_a_subset, tmp_path, 3, {"max_epochs": 4})
    assert sorted(itertools.chain(*seen)) == [*itertools.product(range(4), range(48))]


class Queue(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items


def from_a_queue(rank, folder):
    data = samples(48)
    loader = DataLoader(Queue(data[index] for index in range(rank, 48, 2)), 2)
    leg(folder, 2, loader, max_epochs=1, limit_train_batches=2)
    loader = DataLoader(Queue(data[index] for index in range(24 + rank, 48, 2)), 2)
    return [index for _, index in leg(folder, 2, loader, max_epochs=2).seen]


def test_a_queue_loses_no_item(pools, tmp_path):
    assert pools(2).run(from_a_queue, tmp_path) == [[*range(24, 48, 2)], [*range(25, 48, 2)]]
