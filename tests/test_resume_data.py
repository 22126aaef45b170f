"""Resumes on other data than before, and on data that cannot be read twice."""

import itertools

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler

from fusedcomm import FusedCommStrategy
from tests.loaders import ShuffledBatches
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


class Growing(pl.LightningDataModule):
    def train_dataloader(self):
        count = 24 + 24 * (self.trainer.current_epoch == 2)
        return DataLoader(samples(count), batch_sampler=ShuffledBatches(range(count), 4, False))


def with_growing_data(rank, folder, size, options):
    pl.seed_everything(1)
    return leg(folder, size, Growing(), reload_dataloaders_every_n_epochs=1, **options).seen


def test_virtual_ranks_give_way_to_a_loader_with_more_data(pools, tmp_path):
    seen = pools(2).run(with_growing_data, tmp_path, 2, {"max_steps": 2})
    seen += pools(3).run(with_growing_data, tmp_path, 3, {"max_epochs": 3})
    want = [(epoch, index) for epoch, count in enumerate((24, 24, 48)) for index in range(count)]
    assert sorted(itertools.chain(*seen)) == want


def with_batches(rank, folder, size, keeps, steps):
    """The lengths that the user sees, and whether the loader can be used again."""
    pl.seed_everything(1)
    loader = DataLoader(samples(48), batch_sampler=ShuffledBatches(range(48), 4, False))
    model = leg(folder, size, loader, keeps, max_steps=steps)
    trainer, model.predict_step = model.trainer, lambda batch: batch[2]
    lengths = len(trainer.train_dataloader), trainer.num_training_batches
    return *lengths, bool(trainer.predict(model, trainer.train_dataloader))


def test_the_loader_of_virtual_ranks_has_the_first_runs_length_until_they_end(pools, tmp_path):
    legs = [(3, True, 1), (2, True, 5), (2, False, 6)]
    got = [pools(size).run(with_batches, tmp_path, size, *rest)[0] for size, *rest in legs]
    assert got == [(4, 4, True), (4, 4, True), (6, 6, True)]


class WholeFile(DistributedSampler):
    pass


def with_own_files(rank, folder, size, steps):
    data = samples(24 + rank)
    loader = DataLoader(data, 4, sampler=WholeFile(data, 1, 0))
    return leg(folder, size, loader, max_steps=steps).global_step


def test_ranks_with_unlike_datasets_agree_to_go_without_virtual_ranks(pools, tmp_path):
    pools(2).run(with_own_files, tmp_path, 2, 2)
    assert pools(3).run(with_own_files, tmp_path, 3, 8) == [8] * 3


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
