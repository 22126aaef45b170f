"""Which samples a rank trains on, and with what weight. Arithmetic only.

An epoch's order is one list of samples, padded to a multiple of the world size; a position is a
place in it. A batch is what the Trainer counts: a stretch of positions, over all ranks. A share is
the part of a batch that one rank runs at once. The layout remembers how the first run cut the
order, so that any number of ranks can form the same batches.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Share(NamedTuple):
    positions: range
    weight: float  # of the share's mean loss, when gradients are averaged over the ranks
    some_empty: bool  # whether any rank has no samples in this turn


WHOLE = Share(range(0), 1.0, False)  # a batch as the user's loader makes it


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Layout:
    ranks: int
    batch_size: int
    # Positions per batch. It is ranks * batch_size until the user trades batch size for
    # accumulation, which moves the line between batches but not that between optimizer steps.
    width: int

    def positions(self, samples: int, pads: bool, drops_last: bool) -> int:
        each = ceil_div(samples, self.ranks) if pads else samples // self.ranks
        return self.ranks * (each - each % self.batch_size if drops_last else each)


@dataclass(frozen=True)
class Remainder:
    """The rest of an epoch that was begun with another global batch."""

    first_batch: int
    first_position: int
    end: int


@dataclass(frozen=True)
class Epoch:
    layout: Layout
    end: int
    remainder: Remainder | None = None

    def __len__(self) -> int:
        return ceil_div(self.end, self.layout.width)

    @property
    def last_position(self) -> int:
        return self.end if self.remainder is None else self.remainder.end

    def position(self, batch: int) -> int:
        rest = self.remainder or Remainder(0, 0, self.end)
        return min(rest.end, rest.first_position + (batch - rest.first_batch) * self.layout.width)

    def shares(self, batch: int, rank: int, size: int, limit: int) -> list[Share]:
        """As few as possible of at most `limit` samples each, and as many on every rank."""
        shares = []
        for stretch, numerator, denominator in self._equal_weights(batch):
            turns = ceil_div(len(stretch), size * limit)
            for turn in range(turns):
                dealt = stretch[len(stretch) * turn // turns : len(stretch) * (turn + 1) // turns]
                mine = dealt[rank::size]
                weight = size * len(mine) * numerator / denominator
                shares.append(Share(mine, weight, len(dealt) < size))
        return shares

    def _equal_weights(self, batch: int) -> list[tuple[range, int, int]]:
        """The batch in stretches, each with its samples' weight in the batch as a fraction."""
        begin, end = self.position(batch), self.position(batch + 1)
        if self.remainder is not None:
            return [(range(begin, end), 1, end - begin)]
        # Samples weighed more in the first run's short last micro-batch.
        ranks, batch_size, width = self.layout.ranks, self.layout.batch_size, self.layout.width
        short = self.end // ranks % batch_size
        edge = self.end - short * ranks
        return [
            (range(begin, min(end, edge)), 1, width),
            (range(max(begin, edge), end), batch_size, width * short),
        ]
