"""Gradients that are not finite, on devices, whose host does not wait to learn of them."""

import math
import warnings

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from fusedcomm import FusedCommStrategy
from tests.cuda.test_links import NCCL, on_link
from tests.lightning.explain.test_gradients import Normed
from tests.support.models import QUIET, Net, assert_same, samples


def fit(device, model, nonfinite, bad=(), without=()):
    data = samples(32)
    data.tensors[0][list(bad)] = math.nan
    data = [data[at] for at in range(32) if at // 4 not in without]
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False))
    strategy = FusedCommStrategy(parallel_devices=[device] * 2, timeout=60, nonfinite=nonfinite)
    trainer = pl.Trainer(strategy=strategy, max_epochs=1, **QUIET | {"accelerator": device.type})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(model, loader)
        except FloatingPointError as error:
            warnings.warn(str(error), stacklevel=1)
    said = [str(each.message) for each in caught if "In step" in str(each.message)]
    return {k: v.cpu() for k, v in model.state_dict().items() if "tracked" not in k}, said


class Watched(Normed):
    """Notes the steps in which the host reads the step's own verdict, and so would wait for it."""

    def on_train_start(self):
        self.waits, self.patch = [], pytest.MonkeyPatch()
        read, comm = torch.Tensor.__bool__, self.trainer.strategy.comm
        allreduce, verdicts = comm.allreduce, []

        def noting(tensors, op, label, **how):
            verdicts.extend(tensors if "finite" in label else ())
            return allreduce(tensors, op, label, **how)

        def reading(tensor):
            self.waits += [self.global_step] * any(tensor is each for each in verdicts)
            return read(tensor)

        self.patch.setattr(comm, "allreduce", noting)
        self.patch.setattr(torch.Tensor, "__bool__", reading)

    def on_train_end(self):
        self.patch.undo()


def test_steps_are_skipped_or_refused_on_the_device_and_named_later():
    def body(rank, device):
        want, _ = fit(device, Normed(), "warn", without=(0, 3, 7))
        got, skipped = fit(device, model := Watched(), "skip", bad=(1, 13, 28))
        assert_same(got, want)
        assert model.waits == [0, 1]  # until the optimizer has its state

        want, _ = fit(device, Net(), "warn", without=range(3, 8))
        got, raised = fit(device, Net(), "raise", bad=[13])
        assert_same(got, want)
        return skipped, raised, fit(device, Net(), "warn", bad=[29])[1]

    (skipped, (raised,), (last,)), (silent, (also_raised,), _) = on_link(NCCL, 2, body)
    assert [each.split()[2] for each in skipped] == ["0", "3", "7"] and not silent
    assert "on rank 1. Rank 1 had the samples 13, 15." in skipped[1]
    assert raised == also_raised and raised.startswith("In step 3 the gradient")
    assert last.startswith("In step 7") and "Rank 1 had the samples 29, 31." in last
