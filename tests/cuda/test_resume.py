"""Resumes and deaths on devices, against the undisturbed run."""

from contextlib import ExitStack

import pytest
from torch import nn

from tests.cuda.machine import allow_nccl, cards_for, take_device
from tests.cuda.test_links import IPC, NCCL
from tests.support.mortal import Death, Rescues, step_of
from tests.support.ranks import Pool, Raised
from tests.support.resume import BATCH, ROUNDING, Leg, Program, Resumes

BACKWARD = Death("on_after_backward", 3)


class Noisy(Program):
    options, count = {"max_epochs": 2}, 24

    def build(self):
        self.b = nn.Sequential(self.b, nn.BatchNorm1d(4), nn.Dropout(0.3))


def on(link, size):
    """The options of a Pool whose ranks have this link."""
    cards = cards_for(link, size)

    def prepare(rank):
        if link == NCCL:
            allow_nccl(rank, cards)
        take_device(cards[rank])
        return {}

    return {"env": prepare}


@pytest.fixture(params=[IPC, NCCL])
def link(request):
    return request.param


@pytest.fixture
def resumes(link, tmp_path):
    with ExitStack() as pools:
        yield Resumes(lambda size: pools.enter_context(Pool(size, **on(link, size))), tmp_path)


def test_logical_ranks_go_on_with_fewer_cards(resumes, link):
    chain = resumes.chain(Noisy, Leg(3, BATCH, 3, strategy={"async_checkpoint": True}), Leg(2))
    chain.assert_exact()
    assert f"over {link}" in chain.last[0].said


def test_a_rescued_run_is_the_undisturbed_one(resumes, link):
    rescues = Rescues(resumes)
    rescues.crash(Noisy, BACKWARD, **on(link, 2))
    (result, *_) = results = rescues.finish(Noisy)
    rescues.compared(Noisy, results).assert_exact()
    assert step_of(result.start) >= 1


def test_the_survivors_go_on_in_place(resumes, link):
    rescues = Rescues(resumes)
    left = rescues.crash(Noisy, BACKWARD, Leg(3, strategy={"min_ranks": 2}), **on(link, 3))
    assert not [each.trace for each in left if isinstance(each, Raised)]
    rescues.compared(Noisy, left, Leg(3)).assert_exact(ROUNDING)
    assert "rank 1 died, and training goes on" in left[0].said
