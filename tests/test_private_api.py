"""The table of Lightning's private names is whole, and is checked."""

import ast

import lightning.pytorch as pl
import pytest
from lightning.pytorch.demos import BoringModel

from fusedcomm.lightning.private import install, names
from tests.programs import ROOT

LAYER = ROOT / "strategy_pkg/fusedcomm/lightning"


def private_names(path):
    attributes = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute))
    return {n.attr for n in attributes if n.attr.startswith("_") and not n.attr.endswith("__")}


def test_every_private_name_in_use_is_listed_and_stays_in_its_folder():
    listed = {*" ".join([*names.USED.values(), names.USED_LATER]).split()}
    listed |= {name for mixin in install.MIXINS.values() for name in names.overrides(mixin)}
    inside = set().union(*map(private_names, (LAYER / "private").glob("*.py")))
    assert inside - listed == set()
    outside = [path for path in LAYER.rglob("*.py") if path.parent.name != "private"]
    foreign = {
        (path.name, node.attr)
        for path in outside
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in listed and node.attr.startswith("_")
        if ast.unparse(node.value) != "self"
    }
    assert foreign == set()


@pytest.mark.parametrize("name", ["_broadcast_sigterm_tensor", "_build_kwargs"])
def test_a_method_that_lightning_has_lost_is_named_before_any_rank_starts(monkeypatch, name):
    trainer = pl.Trainer(strategy="fusedcomm", accelerator="cpu", devices=2)
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop), name)
    with pytest.raises(RuntimeError, match=f"lacks trainer.fit_loop.epoch_loop.{name}"):
        trainer.fit(BoringModel())
    assert trainer.strategy.launcher.procs == []
