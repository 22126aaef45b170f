"""The public names, which later releases must keep, and the manual's own code."""

import re
import runpy
from dataclasses import fields
from inspect import signature

import pytest

import fusedcomm
from fusedcomm.options import Options
from tests.support.models import launch
from tests.support.programs import ROOT

COLLECTIVES = """
    allgather allgather_async allreduce allreduce_ allreduce_async allreduce_async_ alltoall
    alltoall_async broadcast broadcast_ broadcast_async broadcast_async_ grouped_allgather
    grouped_allgather_async grouped_allreduce grouped_allreduce_ grouped_allreduce_async
    grouped_allreduce_async_ grouped_reducescatter grouped_reducescatter_async reducescatter
    reducescatter_async sparse_allreduce_async allgather_object barrier join poll synchronize
"""
OTHERS = """
    Adasum Average Max Min Product Sum ReduceOp Compression CommError
    FusedCommStrategy DistributedOptimizer SyncBatchNorm
    ProcessSet add_process_set global_process_set remove_process_set
    init shutdown is_initialized rank size local_rank local_size cross_rank cross_size
    broadcast_object broadcast_optimizer_state broadcast_parameters start_timeline stop_timeline
"""
OPTIONS = """
    op fusion_threshold_mb compression timeout shard_optimizer shard_gradients fuse_optimizer
    loss_weight_key keep_global_batch logical_ranks split_batches async_checkpoint exact_eval
    broadcast_buffers forward_sync_buffers rescue min_ranks nonfinite timeline log_timing
    start_method process_group_backend ddp_comm_hook ddp_comm_state ddp_comm_wrapper
    model_averaging_period
"""


def test_the_public_names_are_exactly_these():
    assert fusedcomm.__all__ == sorted((COLLECTIVES + OTHERS).split())
    assert all(getattr(fusedcomm, name) is not None for name in fusedcomm.__all__)
    assert fusedcomm.testing.__all__ == ["on_threads", "run_threads"]
    parallel = ["data_parallel", "gather", "parallel_apply", "replicate", "scatter"]
    assert fusedcomm.parallel.__all__ == parallel


def test_each_option_is_an_argument_and_is_in_the_manual():
    names = OPTIONS.split()
    assert [field.name for field in fields(Options)] == names
    assert list(signature(fusedcomm.FusedCommStrategy).parameters)[: len(names)] == names
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    assert documented == names


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/options.md", "docs/resume.md", "docs/threads.md", "docs/parallel.md"],
)
def test_the_manuals_snippets_run(page, tmp_path, monkeypatch):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    monkeypatch.chdir(tmp_path)
    for snippet in snippets:
        (tmp_path / "snippet.py").write_text(snippet)
        launch(2, lambda rank: bool(runpy.run_path("snippet.py", run_name="__main__")))


def test_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
