"""Training on devices, against one process or an uninterrupted run."""

import math
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks import gpu
from benchmarks.workloads import mlp
from fusedcomm import FusedCommStrategy
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm.cuda.kernels import NativeKernels
from fusedcomm.options import Options
from fusedcomm.training.data_parallel import DataParallel
from tests.cuda.machine import ON_GPU, cards_for, take_device
from tests.cuda.test_links import IPC, NCCL, on_link
from tests.models import QUIET, Net, assert_replicas_match, fit, fit_alone, launch, samples

MIXED = "16-mixed" if ON_GPU else "bf16-mixed"


def fit_on(link, options, size=2, checkpoint=None, save=None, **arguments):
    cards = cards_for(link, size) or pytest.skip(f"needs {size} GPUs")

    def body(rank):
        device = take_device(cards[rank])
        devices = [torch.device("cuda", card) if ON_GPU else device for card in cards]
        strategy = FusedCommStrategy(parallel_devices=devices, timeout=60, **options)
        settings = {**QUIET, "accelerator": device.type, "max_epochs": 2, **arguments}
        model, trainer = Net(), pl.Trainer(strategy=strategy, **settings)
        trainer.fit(model, DataLoader(samples(24), 2, shuffle=True), ckpt_path=checkpoint)
        if save:
            trainer.save_checkpoint(save)
        assert world_communicator().describe().endswith(link)
        return {name: value.cpu() for name, value in model.state_dict().items()}

    return launch(size, body)


@pytest.mark.parametrize(
    ("link", "options", "tolerance"),
    [
        (IPC, {"fusion_threshold_mb": 1e-4}, 1e-5),
        (IPC, {"shard_optimizer": True, "compression": "fp16"}, 3e-3),
        (NCCL, {"fusion_threshold_mb": 1e-4}, 1e-5),
    ],
)
def test_a_fit_matches_one_process(link, options, tolerance):
    assert_replicas_match(fit_on(link, options), fit_alone(2), tolerance)


def test_adasum_trains_as_it_does_on_the_cpu():
    options = {"op": "adasum"}
    assert_replicas_match(fit_on(IPC, options), fit(2, strategy=options)[0], 1e-4)


@pytest.mark.parametrize("link", [IPC, NCCL] if ON_GPU else [IPC])
def test_a_mixed_precision_fit_resumes_exactly(link, tmp_path):
    size = max(2, torch.cuda.device_count()) if link == NCCL else 2
    how = {"link": link, "options": {}, "size": size, "precision": MIXED}
    fit_on(**how, max_steps=2, save=tmp_path / "stopped.ckpt")
    resumed = fit_on(**how, checkpoint=tmp_path / "stopped.ckpt")
    assert_replicas_match(resumed, fit_on(**how)[0], 1e-6)


def reduced(device, **options):
    model = Net().to(device)
    reducer = DataParallel(world_communicator(), model, Options(**options)).reducer

    def step(spoil=lambda loss: loss):
        model.zero_grad()
        with reducer.reducing(True):
            spoil(model(torch.ones(2, 4, device=device)).sum()).backward()

    return model, reducer, step


def test_a_bucket_takes_one_launch_each_way_and_no_synchronisation():
    def body(rank, device):
        _, _, step = reduced(device, compression="bf16")
        step()
        kernels, launches = NativeKernels().module, []

        def count(owner, name):
            launch = getattr(owner, name)

            def counted(*given):
                launches.extend((name, len(each)) for each in given if isinstance(each, list))
                return launch(*given)

            setattr(owner, name, counted)

        count(kernels, "convert"), count(kernels.Bucket, "pack"), count(kernels.Bucket, "unpack")
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("error")
        step()
        return launches

    assert on_link(NCCL, 1, body) == [[("pack", 6), ("unpack", 6)]]


@pytest.mark.skipif(not ON_GPU, reason="needs real streams")
def test_the_host_runs_ahead_of_a_busy_device():
    def body(rank, device):
        _, _, step = reduced(device)
        step(), step()
        torch.cuda._sleep(2 * 10**9)
        busy = torch.cuda.current_stream().record_event()
        step()
        return not busy.query()

    assert on_link(IPC, 2, body) == [True, True]


def test_a_gradient_that_is_not_finite_is_reported_one_step_late():
    def body(rank, device):
        model, _, step = reduced(device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(lambda loss: loss + model.b.bias.sum() * (math.inf if rank == 1 else 0))
            assert model.b.bias.grad.isinf().all() and not caught
            step()
        return [str(warning.message) for warning in caught]

    (said,), silent = on_link(IPC, 2, body)
    assert "'b.bias' is NaN or infinite on rank 1" in said and not silent


@pytest.mark.parametrize(("link", "size", "early"), [(NCCL, 2, False), (IPC, 2, True)])
def test_buckets_wait_for_the_end_of_backward_if_it_may_make_other_nccl_calls(link, size, early):
    def body(rank, device):
        model, reducer, step = reduced(device, fusion_threshold_mb=0)
        launched = []
        model.a.weight.register_post_accumulate_grad_hook(
            lambda _: launched.append(bool(reducer._layout.handles))
        )

        def with_collective(loss):
            dist.all_reduce(loss.detach().clone())
            return loss

        for spoil in torch.clone, torch.clone, with_collective, torch.clone:
            step(spoil)
        hook = model.b.bias.register_hook(with_collective)
        step()
        hook.remove()
        step()
        return launched

    assert on_link(link, size, body) == [[False, True, early, True, True, early]] * size


def test_the_benchmark_compares_all_that_has_a_target():
    def body(rank):
        device = take_device()
        dist.init_process_group("fusedcomm")
        return [*gpu.kernel_rows(device, [8, 100], 1e-4), gpu.step_row(device, mlp(4, 4), 1e-4)]

    (rows,) = launch(1, body)
    assert len(rows) == 7 and all(0 < ratio < math.inf for _, ratio, _ in rows)
