"""A rank dies or raises somewhere, and the same program goes on from what a survivor wrote."""

import inspect
import os
import signal
import warnings
from dataclasses import dataclass, field

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from fusedcomm import FusedCommStrategy
from tests.models import Net, samples, weights
from tests.programs import ROOT, python
from tests.ranks import Pool


@dataclass(frozen=True)
class Death:
    hook: str
    step: int = 3  # at the first chance once so many optimizer steps are done
    rank: int = 1
    way: str = "SIGKILL"
    accumulation: int = 1
    size_after: int = 2
    strategy: dict = field(default_factory=dict)


class Stumbles(torch.optim.SGD):
    def step(self, closure):
        loss, first = closure(), self.param_groups[0]["params"][0].data
        kept = first.clone()
        first.zero_()
        self.midway()
        first.copy_(kept)
        with torch.no_grad():
            inspect.unwrap(torch.optim.SGD.step)(self)
        return loss


class Mortal(Net):
    def __init__(self, death):
        super().__init__()
        self.death = death

    def reach(self, hook):
        death = self.death
        here = death and (hook, self.global_rank) == (death.hook, death.rank)
        if here and self.global_step >= death.step and not self.trainer.sanity_checking:
            self.death = None
            if death.way == "raise":
                raise ArithmeticError
            os.kill(os.getpid(), getattr(signal, death.way))

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True)

    def on_before_backward(self, loss):
        self.a.weight.register_hook(lambda _: self.reach("backward"))
        if self.trainer.fit_loop.epoch_loop.batch_idx % 2:
            self.reach("accumulation")

    def configure_optimizers(self):
        optimizer = Stumbles(self.parameters(), 0.1, momentum=0.9)
        optimizer.midway = lambda: self.reach("update")
        optimizer.register_step_post_hook(lambda *_: self.reach("stepped"))
        steps = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        return [optimizer], [{"scheduler": steps, "interval": "step"}]


for _hook in (
    *("on_train_batch_start", "on_before_optimizer_step", "on_validation_batch_end"),
    *("on_train_epoch_start", "on_train_epoch_end", "on_save_checkpoint"),
):
    setattr(Mortal, _hook, lambda self, *_, hook=_hook: self.reach(hook))


def fit(rank, death, dies, size, folders, model=Mortal):
    pl.seed_everything(1, verbose=False)
    folder = folders[rank % len(folders)]
    trainer = pl.Trainer(
        strategy=FusedCommStrategy(rescue=folder / "rescue", timeout=20, **death.strategy),
        accelerator="cpu",
        devices=size,
        max_epochs=3,
        accumulate_grad_batches=death.accumulation,
        default_root_dir=folder,
        callbacks=pl.callbacks.ModelCheckpoint(folder, save_last=True),
    )
    module = model(death if dies else None)
    data = DataLoader(samples(48), 4, shuffle=True), DataLoader(samples(12), 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(module, *data, ckpt_path="last", weights_only=True)
        except BaseException:
            return trainer.global_step
    return weights(module), [str(each.message) for each in caught], str(trainer.ckpt_path)


def crash(death, folders, model=Mortal):
    """The most steps that any survivor of three ranks had finished."""
    stops = death.way == "SIGSTOP"
    with Pool(3, timeout=2 if stops else 20) as pool:
        pool.start(fit, death, True, 3, folders, model)
        outcomes = pool.outcomes(range(3 - stops))
        return max(step for step in outcomes if isinstance(step, int))


def assert_goes_on(pools, death, folders, tmp_path):
    size = death.size_after
    found, said, path = pools(size, timeout=20).run(fit, death, False, size, folders)[0]
    whole = pools(3, timeout=20).run(fit, death, False, 3, [tmp_path / "whole"])[0][0]
    torch.testing.assert_close(found, whole, rtol=0, atol=1e-5)
    assert not [each for each in said if "not exact" in each or "no last" in each]
    return path


DEATHS = {
    "before a batch": Death("on_train_batch_start"),
    "rank 0 in backward": Death("backward", rank=0, size_after=3),
    "inside an accumulation": Death("accumulation", accumulation=2),
    "before the update": Death("on_before_optimizer_step", step=5),
    "an error in the update": Death("update", way="raise", rank=0),
    "a rank that times out": Death("backward", way="SIGSTOP", rank=2),
    "in validation": Death("on_validation_batch_end", rank=0),
    "at an epoch's end": Death("on_train_epoch_end", step=8),
    "at an epoch's start": Death("on_train_epoch_start"),
    "in a save": Death("on_save_checkpoint", step=8, rank=0),
    "an error after the update": Death("stepped", way="raise", rank=2),
    "an error in backward": Death("backward", way="raise", rank=0),
    "SIGTERM": Death("accumulation", way="SIGTERM", accumulation=2),
}


@pytest.mark.parametrize("death", DEATHS.values(), ids=DEATHS)
def test_no_finished_step_is_lost(pools, tmp_path, death):
    finished = crash(death, [tmp_path])
    (file,) = (tmp_path / "rescue").glob("*.ckpt")
    assert int(file.stem.rpartition("=")[2]) >= max(finished, death.step)
    (tmp_path / "rescue/notes.ckpt").touch()
    assert_goes_on(pools, death, [tmp_path], tmp_path)
    assert os.listdir(tmp_path / "rescue") == ["notes.ckpt"]


class DiesWriting(Mortal):
    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def test_another_rank_takes_over_from_the_writer_and_its_own_disk_is_read(pools, tmp_path):
    death = Death("backward", step=2, size_after=3)
    folders = [tmp_path / name for name in "abc"]
    crash(death, folders[:1], DiesWriting)
    folders[0].rename(folders[2])
    assert assert_goes_on(pools, death, folders, tmp_path).startswith(f"{folders[2]}/rescue/")


def test_the_users_own_checkpoint_wins_if_it_is_newer(pools, tmp_path):
    death = Death("backward", step=2)
    crash(death, [tmp_path])
    (early,) = (tmp_path / "rescue").glob("*.ckpt")
    content = early.read_bytes()
    crash(Death("backward", step=9), [tmp_path])
    (late,) = (tmp_path / "rescue").glob("*.ckpt")
    late.unlink()
    early.write_bytes(content)  # as on a host that comes back
    assert assert_goes_on(pools, death, [tmp_path], tmp_path).endswith("last.ckpt")


def test_a_sharded_optimizer_says_what_is_lost_before_and_after(pools, tmp_path):
    death = Death("backward", strategy={"shard_optimizer": True})
    crash(death, [tmp_path])
    _, said, path = pools(2, timeout=20).run(fit, death, False, 2, [tmp_path])[0]
    assert path.endswith("step=3.ckpt")
    assert all(part in str(said) for part in ("cannot be rescued", "its state starts afresh"))


def test_a_folder_that_cannot_be_written_is_refused_before_training(pools, tmp_path):
    (tmp_path / "rescue").touch()
    assert (
        pools(2, timeout=20).run(refusal, tmp_path)
        == [f"Rank 0 cannot write to rescue={tmp_path}/rescue"] * 2
    )


def refusal(rank, folder):
    strategy = FusedCommStrategy(rescue=folder / "rescue")
    with pytest.raises(RuntimeError) as caught:
        pl.Trainer(strategy=strategy, accelerator="cpu", devices=2).fit(Net(), samples(4))
    return str(caught.value).partition(":")[0]


def test_lightnings_launcher_waits_for_a_slow_rescue(tmp_path):
    output = python(ROOT / "tests/apps/slow_rescue.py", cwd=tmp_path, succeeds=False)
    assert "Forcefully terminating" in output and "rescued step 2" in output, output
