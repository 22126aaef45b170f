"""A slow rank, in the loggers and in the one notice."""

import csv
import logging
import re
import time

import pytest
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, default_collate

from fusedcomm.lightning.explain import timing
from tests.support.models import Net, make_trainer, samples

PAUSE = 0.02


class Slow(Net):
    """All ranks compute for one pause. Rank 1 takes two more, in these batches."""

    def __init__(self, where, batches):
        super().__init__()
        self.where, self.batches = where, batches

    def drag(self, where):
        slow = self.trainer.fit_loop.epoch_loop.batch_progress.total.completed in self.batches
        time.sleep(2 * PAUSE * (slow and where == self.where and self.global_rank == 1))

    def collate(self, batch):
        self.drag("data")
        return default_collate(batch)

    def on_train_batch_end(self, *_):
        time.sleep(PAUSE)
        self.drag("compute")


def fit(rank, folder, where, batches, steps, options):
    timing.STRETCH_SECONDS, timing._FIRST_BATCHES, said = 4 * PAUSE, 2, []
    logging.getLogger("fusedcomm").filters = [lambda record: said.append(record.getMessage())]
    model, logger = Slow(where, batches), CSVLogger(folder, "", "")
    trainer = make_trainer(2, options, logger=logger, max_steps=steps, log_every_n_steps=5)
    trainer.fit(model, DataLoader(samples(100), 2, collate_fn=model.collate))
    return said


@pytest.mark.parametrize("where", ["data", "compute"])
def test_each_interval_tells_data_from_compute_and_one_notice_names_the_rank(
    pools, tmp_path, where
):
    (notice,), silent = pools(2).run(fit, tmp_path, where, range(15), 15, {"log_timing": True})
    with open(tmp_path / "metrics.csv") as log:
        rows = [{k.split("/")[-1]: float(v) for k, v in row.items()} for row in csv.DictReader(log)]
    assert [row["step"] for row in rows] == [4, 9, 14, 15] and not silent
    for row in rows:
        assert row["slowest_rank"] == 1 and row["batch_seconds"] >= 3 * PAUSE
        assert sum(
            row[k] for k in ("data", "compute", "communicating", "waiting")
        ) == pytest.approx(1)
        # One pause, as the ranks' mean. In seconds, since a busy machine stretches the rest.
        assert row["waiting"] * row["batch_seconds"] > PAUSE / 2
        assert (row["slowest_rank_data"] > 0.3) == (where == "data")
    suspect = "its loader" if where == "data" else "its device"
    assert re.match(f"fusedcomm: rank 1 holds the others up.* Look at {suspect}", notice)


def test_a_rank_that_is_slow_only_briefly_is_not_named(pools, tmp_path):
    assert pools(2).run(fit, tmp_path, "compute", [0, 1], 8, {}) == [[], []]
