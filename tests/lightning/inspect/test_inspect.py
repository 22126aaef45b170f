"""`fusedcomm inspect`, against the files and the resumes that it speaks of."""

import json
import math
import shutil
import sys
from collections import deque

import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf
from torch import nn

from fusedcomm.__main__ import main
from tests.support.programs import ROOT
from tests.support.resume import BATCH, Leg, Program, Resumes


class Noisy(Program):
    def build(self):
        self.b = nn.Sequential(nn.Dropout(), self.b)


@pytest.fixture(scope="module")
def saved(pools, tmp_path_factory):
    resumes = Resumes(pools, tmp_path_factory.mktemp("inspect"))
    resumes.run(Noisy, Leg(2, BATCH, 8))
    return resumes


@pytest.fixture
def inspect(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fusedcomm", "inspect", *map(str, arguments)])
        status, text = main(), capsys.readouterr().out
        return status, json.loads(text)["checkpoints"] if "--json" in arguments else text

    return run


def test_it_says_where_a_checkpoint_stands(saved, inspect):
    status, (found,) = inspect(saved.path, "--json")
    want = {"step": 8, "epoch": 1, "batches": 2, "logical_ranks": 2, "global_batch": 8}
    assert status == 0 and found | want | {"whole": True, "finite": True} == found
    assert "position       step 8, in epoch 1, after 2 of its batches" in inspect(saved.path)[1]


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_it_foresees_the_line_and_the_warning_of_a_resume(saved, inspect, tmp_path, devices):
    path = shutil.copy(saved.path, tmp_path)
    resume = inspect(path, "--devices", devices, "--json")[1][0]["resume"]
    real = saved.run(Noisy, Leg(devices), resumes=str(path), name=f"on {devices}")[0]
    assert resume["does"].startswith(real.line.removeprefix("fusedcomm: ")) and real.line
    said = [f"This resume is not exact. {' '.join(resume['inexact'])}"] * bool(resume["inexact"])
    assert said == real.warnings and resume["is_exact"] == (devices < 3)


def test_a_folder_lists_each_file_with_its_trouble(saved, inspect, tmp_path):
    def name(step):
        return tmp_path / f"rescue-abcdef-0123abcd-epoch=1-batch=2-step={step}.ckpt"

    assert inspect(tmp_path) == (1, "")
    whole, checkpoint = saved.path.read_bytes(), torch.load(saved.path)
    name(7).write_bytes(whole[: len(whole) // 2])
    weight = checkpoint["state_dict"]["a.weight"].numpy().tobytes()
    name(6).write_bytes(whole.replace(weight, bytes(len(weight))))
    checkpoint["state_dict"]["a.bias"][0] = math.nan
    checkpoint["optimizer_states"][0]["state"][0]["momentum_buffer"][0] = math.inf
    torch.save(checkpoint, name(8))
    status, (spoilt, cut, changed) = inspect(tmp_path, "--json")
    assert status == 1 and spoilt["whole"] and not spoilt["finite"]
    assert spoilt["not_finite"] == ["a.bias", "optimizer_states[0]['state'][0]['momentum_buffer']"]
    assert "cut short" in cut["trouble"] and "checksum" in changed["trouble"]
    shutil.copy(saved.path, tmp_path / "last.ckpt")
    assert inspect(tmp_path)[0] == 0


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, self.path)


def test_it_runs_no_code_and_names_stay_text(saved, inspect, tmp_path):
    checkpoint = torch.load(saved.path)
    config = OmegaConf.create({"lr": 0.1, "widths": [1, 2]})
    checkpoint["hyper_parameters"] = {
        "config": config,
        "more": AttributeDict(hook=Touches(tmp_path / "touched")),
    }
    checkpoint["state_dict"]["\x1b[2J"] = torch.tensor(math.nan)
    torch.save(checkpoint, tmp_path / "odd.ckpt")
    _, text = inspect(tmp_path / "odd.ckpt")
    assert "step 8" in text and "\\x1b[2J" in text and not (tmp_path / "touched").exists()
    torch.load(tmp_path / "odd.ckpt", weights_only=False)
    assert (tmp_path / "touched").exists()


class Config(dict):
    pass


def test_a_programs_own_containers_do_not_make_a_file_look_damaged(saved, inspect, tmp_path):
    checkpoint, path = torch.load(saved.path), tmp_path / "with spaces.ckpt"
    torch.save(checkpoint | {"mine": [Config(lr=0.1), Config(), deque([1.0, 2.0], 5)]}, path)
    assert inspect(path)[0] == 0
    assert inspect(tmp_path) == inspect(path)  # a folder of ModelCheckpoint's, with no last.ckpt
    torch.save(checkpoint | {"mine": sys.exit}, path)
    assert "whole          unknown: it cannot be read without running" in inspect(path)[1]


@pytest.mark.parametrize("name", ["version-1.ckpt", "version-2-turns.ckpt", "version-2-rescue"])
def test_it_reads_earlier_formats(inspect, name):
    _, (found,) = inspect(ROOT / "tests/data" / name, "--devices", 3, "--json")
    assert found["finite"] and found["resume"]["does"]


def test_other_files_are_named_for_what_they_are(saved, inspect, tmp_path):
    checkpoint = torch.load(saved.path)
    del checkpoint["fusedcomm"]
    torch.save(checkpoint, tmp_path / "ddp.ckpt")
    assert "not written by fusedcomm" in inspect(tmp_path / "ddp.ckpt", "--devices", 2)[1]
    del checkpoint["optimizer_states"]
    torch.save(checkpoint, tmp_path / "weights.ckpt")
    assert "holds only weights" in inspect(tmp_path / "weights.ckpt", "--devices", 2)[1]
    (tmp_path / "page.ckpt").write_text("<html>")
    assert "no: it is not a checkpoint" in inspect(tmp_path / "page.ckpt")[1]
    assert inspect(tmp_path / "missing.ckpt")[0] == 1
