"""The plan of a resume, over many drawn cases, against the batches of the first run."""

from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedcomm.lightning.resume.plan import World, choose_deal, own_epochs, plan
from fusedcomm.lightning.resume.position import Point
from fusedcomm.lightning.resume.record import Record, Shape
from fusedcomm.lightning.resume.shares import Deal, share_out

SHAPES = st.builds(
    Shape,
    samples=st.integers(20, 90),
    batch_size=st.integers(1, 4),
    strided=st.just(True),
    drops_last=st.booleans(),
)


def saved(size, shapes, batches):
    epochs = own_epochs(size, shapes)
    return Record(
        Point(1, "ready", batches),
        world_size=size,
        batches_per_epoch=max(map(len, epochs)),
        accumulation=1,
        accumulation_setting=1,
        shapes=shapes,
        epochs=epochs,
        ranks=[{"loaders": [{}] * len(shapes)}] * size,
    )


def resumed(record, size, shapes, **settings):
    deal = choose_deal(record, World(size, shapes, **settings))
    length = max(map(len, deal.epochs if deal else own_epochs(size, shapes)))
    made = plan(record, World(size, shapes, batches_per_epoch=length, max_epochs=3, **settings))
    return made, made.deal or Deal(own_epochs(size, shapes), size, shapes[0].batch_size), length


def weights_of(deal, batch, loader):
    """Each position's weight in the gradient, when the ranks' mean losses are averaged."""
    found = Counter()
    for rank in range(deal.size):
        for share in deal.shares(batch, rank, loader):
            for position in share.positions:
                found[position] += share.weight / len(share.positions) / deal.size
    return found


@settings(max_examples=300)
@given(st.integers(1, 5), st.integers(1, 7), st.lists(SHAPES, min_size=1, max_size=3), st.data())
def test_any_world_size_forms_the_first_runs_batches(before, after, shapes, data):
    shapes = tuple(shapes)
    done = data.draw(st.integers(0, max(map(len, own_epochs(before, shapes))) - 1))
    made, deal, length = resumed(saved(before, shapes, done), after, shapes)
    assert (made.point.batches, made.pace, made.inexact) == (done, 1, ())
    for number, shape in enumerate(shapes):
        each = -(-shape.samples // before)
        each -= each % shape.batch_size * shape.drops_last
        for batch in {done, length - 1}:
            first = batch % -(-each // shape.batch_size) * shape.batch_size
            positions = range(first * before, min(each, first + shape.batch_size) * before)
            want = dict.fromkeys(positions, 1 / len(positions))
            assert weights_of(deal, batch, number) == pytest.approx(want)


@settings(max_examples=200)
@given(st.integers(1, 5), st.integers(1, 5), SHAPES, st.data())
def test_another_global_batch_trains_on_the_rest_of_the_epoch_once(before, after, shape, data):
    (old,) = own_epochs(before, (shape,))
    done = data.draw(st.integers(0, len(old) - 1))
    made, deal, length = resumed(
        saved(before, (shape,), done), after, (shape,), keep_global_batch=False
    )
    seen = [at for batch in range(made.point.batches, length) for at in weights_of(deal, batch, 0)]
    rest = list(range(old.position(done), old.end))
    assert sorted(seen) == rest[: length * after * shape.batch_size]


@settings(max_examples=200)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 8), st.integers(1, 2))
def test_ready_made_batches_weigh_the_same_on_any_world_size(sizes, size, least):
    found = Counter()
    for rank in range(size):
        shares = share_out(sizes, size, rank, least)
        assert len(shares) == -(-len(sizes) // size)
        for batch, share in shares:
            assert len(share.positions) not in range(1, min(least, sizes[batch]))
            for position in share.positions:
                found[batch, position] += share.weight / len(share.positions) / size
    want = {(b, at): 1 / n / len(sizes) for b, n in enumerate(sizes) for at in range(n)}
    assert found == pytest.approx(want)


def test_only_another_global_batch_changes_a_schedules_pace():
    small, large = (Shape(samples=n, batch_size=4, strided=True) for n in (64, 256))
    record = saved(2, (small,), 0)
    assert resumed(record, 2, (large,))[0].pace == resumed(record, 4, (large,))[0].pace == 1
    assert resumed(record, 4, (large,), keep_global_batch=False)[0].pace == Fraction(2)
