"""A mixin for the fetcher of training batches."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

Base: Any = Iterator  # as Lightning's class has, or the object's class could not be changed


class Fetcher(Base):
    """Lets the feed know when the Trainer is the one iterating, and ends the epoch together."""

    run: Any
    emptied = False  # whether the next batch only stands in for an empty share

    def __iter__(self) -> Any:
        with self.run.feed.driven():
            return super().__iter__()

    def __next__(self) -> Any:
        feed = self.run.feed
        if self.batches:
            feed.before_prefetch()
        with feed.driven():
            try:
                item = super().__next__()
            except StopIteration:
                feed.agree_on_end(batches_left=0)
                raise
        left = feed.agree_on_end(batches_left=1 if self.done else 2)
        if left < 2:
            self.done, self.batches = True, []
        if left == 0:
            raise StopIteration
        if self.emptied:
            empty = apply_to_collection(item[0], torch.Tensor, lambda t: t[:0] if t.ndim else t)
            return (empty, *item[1:])
        return item
