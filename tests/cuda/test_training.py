"""Training on devices, against one process or an uninterrupted run."""

import math
import os
import threading
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader

from benchmarks import gpu
from benchmarks.workloads import mlp
from fusedcomm import CommError, FusedCommStrategy
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import NativeKernels
from fusedcomm.options import Options
from fusedcomm.training.data_parallel import DataParallel
from fusedcomm.training.state import gather_object
from tests.cuda.machine import ON_GPU, allow_nccl, cards_for, occupy, require_kernels, take_device
from tests.cuda.nccl import LikeNccl
from tests.cuda.test_links import IPC, NCCL, emulated, on_link
from tests.support.models import QUIET, Net, assert_replicas_match, fit, fit_alone, launch, samples
from tests.support.ordered_sums import SUMS, check_sums
from tests.support.ranks import rank_outcomes

MIXED = "16-mixed" if ON_GPU else "bf16-mixed"


def fit_on(link, options, size=2, checkpoint=None, save=None, **arguments):
    cards = cards_for(link, size)

    def body(rank):
        if link == NCCL:
            allow_nccl(rank, cards)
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


def test_a_deterministic_fit_has_the_same_bits_on_any_cards():
    options = {"logical_ranks": 6, "fusion_threshold_mb": 1e-4}
    shared, apart = (
        fit_on(link, options, size, deterministic=True, max_epochs=1)[0]
        for link, size in [(IPC, 2), (NCCL, 3)]
    )
    assert_replicas_match([apart], shared, 0)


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


@emulated
def test_a_checkpoint_on_exception_never_holds_weights_that_saw_an_aborted_reduction(tmp_path):
    last = tmp_path / "last.ckpt"

    class Doom(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 2:
                trainer.save_checkpoint(last)
                LikeNccl.made[0].hangs = True
                if trainer.global_rank == 1:
                    threading.Timer(0.5, os._exit, [1]).start()

    def body(rank):
        strategy = FusedCommStrategy(parallel_devices=[take_device(rank)] * 2, timeout=60)
        callbacks = [Doom(), OnExceptionCheckpoint(tmp_path, "last")]
        settings = {**QUIET, "enable_checkpointing": True, "default_root_dir": tmp_path}
        trainer, model = pl.Trainer(strategy=strategy, callbacks=callbacks, **settings), Net()
        with pytest.raises(CommError, match="rank 1 died"):
            trainer.fit(model, DataLoader(samples(24), 2))
        return max(parameter.abs().max().item() for parameter in model.parameters())

    (spoilt,) = rank_outcomes(2, body, [0], backend=None)
    saved = torch.load(last)
    assert saved["global_step"] == 2
    assert max(value.abs().max() for value in saved["state_dict"].values()) < 2 < spoilt


def test_the_link_only_moves_the_terms_of_an_ordered_sum():
    def body(rank, device):
        world_communicator().connect_device(device)
        launched = [] if ON_GPU else LikeNccl.made[0].launched
        launched.clear()  # of the link's self-test
        check_sums(world_communicator(), device, SUMS[:3])
        assert ON_GPU or {name for name, _ in launched} == {"alltoall_base", "_allgather_base"}

    on_link(NCCL, 3, body)


def test_gathered_state_arrives_in_host_memory():
    def body(rank, device):
        mine = torch.full((3,), float(rank), device=device)
        if not ON_GPU:
            mine = mine.as_subclass(OnDevice)
        everyone = gather_object(world_communicator(), {"step": [mine]})
        return [(type(each["step"][0]), each["step"][0].is_cpu) for each in everyone]

    assert on_link(IPC, 2, body) == [[(torch.Tensor, True)] * 2, []]


class OnDevice(torch.Tensor):
    def to(self, device):
        return self.as_subclass(torch.Tensor)


def reduced(device, **options):
    model = Net().to(device)
    reducer = DataParallel(world_communicator(), model, Options(**options)).reducer

    def step(spoil=lambda loss: loss):
        model.zero_grad()
        with reducer.reducing(True):
            spoil(model(torch.ones(2, 4, device=device)).sum()).backward()

    return model, reducer, step


def only_on_the_host(read):
    def checked(tensor):
        assert not tensor.is_floating_point(), "this would wait for the device"
        return read(tensor)

    return checked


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
        else:
            for read in "item", "tolist", "cpu", "__bool__", "__float__":
                setattr(torch.Tensor, read, only_on_the_host(getattr(torch.Tensor, read)))
        step()
        return launches

    require_kernels()
    assert on_link(NCCL, 2, body) == [[("pack", 6), ("unpack", 6)]] * 2


@pytest.mark.skipif(not ON_GPU, reason="the emulation cannot queue torch's own operations")
def test_the_host_runs_ahead_of_a_busy_device():
    def body(rank, device):
        _, _, step = reduced(device)
        step(), step()
        occupy(1)
        busy = torch.cuda.current_stream().record_event()
        step()
        return not busy.query()

    assert on_link(NCCL, 2, body) == [True, True]


def test_a_gradient_that_is_not_finite_is_reported_one_step_late():
    def body(rank, device):
        model, _, step = reduced(device)
        mark = system.mark

        def behind_a_long_kernel(device):  # or the device might be done within the step
            system.mark = mark
            occupy(2)
            return mark(device)

        system.mark = behind_a_long_kernel
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(lambda loss: loss + model.b.bias.sum() * (math.inf if rank == 1 else 0))
            assert model.b.bias.grad.isinf().all() and not caught
            step()
        return [str(warning.message) for warning in caught]

    (said,), silent = on_link(NCCL, 2, body)
    assert "'b.bias' is NaN or infinite on rank 1" in said and not silent


@pytest.mark.parametrize("link", [NCCL, IPC])
def test_buckets_overlap_backward_whatever_other_calls_the_step_makes(link):
    def body(rank, device):
        model, reducer, step = reduced(device, fusion_threshold_mb=0)
        started = []
        model.a.weight.register_post_accumulate_grad_hook(
            lambda _: started.append(len(reducer._layout.handles))
        )

        def with_collective(loss):
            dist.all_reduce(loss.detach().clone())
            return loss

        step(), step(with_collective)
        model.b.bias.register_hook(with_collective)
        step(), step()
        return started

    for started in on_link(link, 2, body):
        assert min(started) >= 5  # of six, and the last comes with this gradient


@emulated
def test_nccl_is_made_once_before_training_and_sums_buckets_in_ordinary_memory():
    def body(rank, device):
        _, _, step = reduced(device)
        (nccl,) = LikeNccl.made
        step()
        del nccl.launched[:]
        step()
        ((name, op),) = nccl.launched
        assert LikeNccl.made == [nccl] and not nccl.registered
        assert name == "allreduce" and op == dist.ReduceOp.SUM

    on_link(NCCL, 2, body)


@pytest.mark.parametrize("lack", ["a layer", "a backward pass", "a contribution"])
@pytest.mark.parametrize("link", [NCCL, IPC])
def test_a_rank_may_lack_gradients_while_the_others_wait_for_their_devices(link, lack):
    def loss(model, rank, device):
        hidden = model.a(torch.full((2, 4), rank + 1.0, device=device))
        return hidden, (hidden if rank else model.c(model.b(hidden))).sum()

    def body(rank, device):
        model, reducer, _ = reduced(device, fusion_threshold_mb=0)
        contributors, alone = range(2 if lack == "a layer" else 1), Net().to(device)
        sum(loss(alone, each, device)[1] for each in contributors).div(len(contributors)).backward()
        for _ in range(2):
            model.zero_grad()
            hidden, mine = loss(model, rank, device)
            # Loading a kernel does the same, at any point of the first steps.
            hidden.register_hook(lambda _: system.streams(device).synchronize(device))
            if rank not in contributors:
                mine = torch.zeros((), device=device, requires_grad=True).clone()
                mine.register_hook(lambda _: reducer.join_backward(False))
            with reducer.reducing(True):
                reducer.settle() if rank and lack == "a backward pass" else mine.backward()
            got, want = ([p.grad for p in each.parameters()] for each in (model, alone))
            torch.testing.assert_close(got, want)

    on_link(link, 2, body)


def test_gradients_that_travel_as_float16_neither_vanish_nor_overflow():
    def body(rank, device):
        model, _, step = reduced(device, compression="fp16")
        gradient = torch.full_like(model.b.bias, 2.0**-24)
        gradient[0] = 65504
        step(lambda _: model.b.bias.dot(gradient))
        assert model.b.bias.grad.tolist() == gradient.tolist()

    on_link(NCCL, 2, body)


def test_a_rank_that_dies_between_steps_is_named_by_the_next_backward():
    def body(rank, device):
        _, _, step = reduced(device)
        step(), step()
        world_communicator().confirm()
        dist.barrier()
        if rank == 1:
            os._exit(1)
        step()

    assert "rank 1 died" in on_link(NCCL, 2, body, run=rank_outcomes)[0].message


def test_the_benchmark_compares_all_that_has_a_target():
    def body(rank):
        device = take_device()
        dist.init_process_group("fusedcomm")
        steps = [gpu.step_row(device, mlp(4, 4), 1e-4), *gpu.call_rows(device, 2)]
        return [*gpu.kernel_rows(device, [8, 100], 1e-4), *steps]

    require_kernels()
    (rows,) = launch(1, body)
    assert len(rows) == 9 and all(0 < ratio < math.inf for _, ratio, _ in rows)
