"""The config group, in this project's app and in someone else's."""

import csv
import math
import re

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch import Trainer
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from tests.support.models import launch
from tests.support.programs import ROOT, forked, python

APP = ROOT / "tests/apps/hydra_app"
pytestmark = pytest.mark.timeout(600)


def strategy_of(folder, *overrides):
    with initialize_config_dir(str(folder), version_base="1.3"):
        config = compose("config", ["+strategy=fusedcomm", *overrides])
    return instantiate({"_target_": "lightning.pytorch.Trainer", **config.trainer}).strategy


def lines_of(output):
    """All but the progress bar, be it tqdm's or Rich's."""
    bar = r"\s*($|Epoch \d|Sanity Checking|Training:|Validation(:| DataLoader)|\w+_(loss|acc):)"
    return [line for line in output.replace("\x1b[A", "").splitlines() if not re.match(bar, line)]


def test_overrides_reach_the_strategy_in_any_spelling():
    overrides = ["op=Adasum", "compression=none", "fusion_threshold_mb='64'", "timeout=90"]
    options = strategy_of(APP, *(f"strategy.{each}" for each in overrides)).options
    assert (options.op, options.compression, options.fusion_threshold_mb) == ("adasum", None, 64)
    assert options.timeout.total_seconds() == 90 and not options.exact_eval


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("strategy.compresion=bf16", "Did you mean 'compression'.*fusion_threshold_mb"),
        ("strategy.compression=int8", "must be one of None, 'fp16', 'bf16'"),
    ],
)
def test_a_bad_option_lists_what_is_valid(override, message):
    with pytest.raises(Exception, match=message):
        strategy_of(APP, override)


def test_ddps_arguments_are_accepted_as_in_python():
    overrides = "strategy.bucket_cap_mb=5", "strategy.find_unused_parameters=true"
    assert strategy_of(APP, *overrides).options.fusion_threshold_mb == 5


@pytest.mark.parametrize("trainer", ["{devices: 1}", "{devices: 1, strategy: '${strategy}'}"])
def test_an_app_with_a_group_of_its_own_instantiates_our_strategy(tmp_path, trainer):
    (tmp_path / "strategy").mkdir()
    (tmp_path / "strategy/ddp.yaml").write_text(
        "_target_: lightning.pytorch.strategies.DDPStrategy"
    )
    (tmp_path / "config.yaml").write_text(f"defaults: [strategy: ddp, _self_]\ntrainer: {trainer}")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = compose("config", ["strategy=fusedcomm", "strategy.bucket_cap_mb=5"])
    given = {} if "strategy" in trainer else {"strategy": instantiate(config.strategy)}
    made = Trainer(**instantiate(config.trainer), **given)
    assert made.strategy.options.fusion_threshold_mb == 5


def test_a_config_saved_on_windows_gives_the_same_run(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    text = (APP / "config.yaml").read_text().replace("\n", "\r\n")
    (folder / "config.yaml").write_bytes(text.encode("utf-8-sig"))
    assert strategy_of(folder).options == strategy_of(APP).options


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_world_and_one_folder(tmp_path):
    sweep = ["-m", "+strategy=fusedcomm", "strategy.compression=bf16", "trainer.devices=2,3"]
    output = python(APP / "app.py", *sweep, "hydra.sweep.dir=sweep", cwd=tmp_path)
    assert not re.search(r"(?i)warning: .*(hydra|resolver)", output), output
    notes = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*.txt")}
    assert notes == {
        f"sweep/{job}/rank{rank}.txt": f"{size} bf16\n"
        for job, size in enumerate([2, 3])
        for rank in range(size)
    }


def test_train_py_runs_without_the_strategy_and_is_quiet_beside_an_earlier_run(tmp_path):
    (tmp_path / "outputs/checkpoints").mkdir(parents=True)
    (tmp_path / "outputs/checkpoints/last.ckpt").touch()
    output = python(ROOT / "train.py", "trainer.max_steps=5", cwd=tmp_path)
    assert lines_of(output) == ["Training on cpu: 0 GPUs are visible and 1 needed."]


@pytest.mark.slow
def test_a_language_model_is_fine_tuned_on_a_text_file(tmp_path):
    """A small GPT-2 in a folder takes the place of the one that would be downloaded."""
    text, folder = tmp_path / "mon texte.txt", tmp_path / "model"
    text.write_text("one two three four " * 400, encoding="utf-8-sig")

    def save_model_and_train(rank):
        import transformers  # here, since it would make every later fork slower

        words = Tokenizer(WordLevel({w: n for n, w in enumerate(["one", "two", "three", "four"])}))
        words.pre_tokenizer = Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        config = transformers.GPT2Config(vocab_size=4, n_embd=16, n_layer=1, n_head=1)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        job = ROOT / "train.py", "model=gpt2", *overrides
        forked(*job, ranks=2, cwd=tmp_path, preload=["examples.gpt2"])

    overrides = [f"model.name={folder}", f"data.path='{text}'", "data.length=8", "model.lr=0.01"]
    overrides += ["+strategy=fusedcomm", "trainer.devices=2", "hydra.run.dir=run"]
    launch(1, save_model_and_train)
    with open(tmp_path / "run/logs/metrics.csv") as log:
        (loss,) = (float(row["val_loss"]) for row in csv.DictReader(log) if row["val_loss"])
    assert loss < math.log(4) / 4  # far better than a guess


@pytest.mark.slow
def test_the_main_job_learns_on_8_ranks_and_continues_on_3(tmp_path):
    """Every epoch ends with a comparison of the ranks' weights, so success implies they match."""

    def train(name, ranks, *overrides):
        job = ROOT / "train.py", "+strategy=fusedcomm", f"trainer.devices={ranks}", *overrides
        output = forked(
            *job, f"hydra.run.dir={name}", ranks=ranks, cwd=tmp_path, preload=["examples.digits"]
        )
        return output, float(re.findall(r"Validation accuracy: ([\d.]+)%", output)[-1])

    keep_all = "trainer.callbacks.0.filename='{epoch}'", "+trainer.callbacks.0.save_top_k=-1"
    output, accuracy = train("whole", 8, *keep_all)
    assert accuracy >= 97 and "Epoch 19" in output
    said = ["Training on cpu", "fusedcomm: 8 ranks", "fusedcomm: steps", "Validation accuracy"]
    lines = lines_of(output)  # no warning, and nothing once for each rank
    assert len(lines) == len(said) and all(map(str.startswith, lines, said)), output
    with open(tmp_path / "whole/logs/metrics.csv") as log:
        assert sum(bool(row["val_acc"]) for row in csv.DictReader(log)) == 20

    folder = tmp_path / "outputs/checkpoints"
    (folder / "epoch=17.ckpt").rename(folder / "last.ckpt")
    output, resumed = train("rest", 3, "ckpt_path=last")
    assert "resuming 8 -> 3 ranks at epoch 18, sample 0; the global batch stays 128" in output
    want, got = (torch.load(folder / name) for name in ("epoch=19.ckpt", "last.ckpt"))
    assert got["global_step"] == want["global_step"] and resumed == accuracy
    torch.testing.assert_close(got["state_dict"], want["state_dict"], rtol=0, atol=1e-4)

    output, further = train("further", 3, "ckpt_path=last", "trainer.max_epochs=22")
    assert further >= 97 and "Epoch 21" in output
