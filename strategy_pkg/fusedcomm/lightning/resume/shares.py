"""Which samples a rank trains on, and with what weight. Arithmetic only.

An epoch's order is one list of samples, padded to a multiple of the world size; a position is a
place in it. A batch is what the Trainer counts: a stretch of positions, over all ranks. A share is
the part of a batch that one rank runs at once, and all ranks take as many turns at a share. The
batching remembers how the first run cut the order, so that any number of ranks can form the same
batches. To deal is to hand out those batches in shares.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple


class Share(NamedTuple):
    positions: range
    weight: float  # of the share's mean loss, when gradients are averaged over the ranks


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Batching:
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
    """One loader's batches."""

    batching: Batching
    end: int
    remainder: Remainder | None = None

    def __len__(self) -> int:
        return ceil_div(self.end, self.batching.width)

    def __bool__(self) -> bool:
        return True

    @property
    def last_position(self) -> int:
        return self.end if self.remainder is None else self.remainder.end

    def position(self, batch: int) -> int:
        rest = self.remainder or Remainder(0, 0, self.end)
        return min(rest.end, rest.first_position + (batch - rest.first_batch) * self.batching.width)

    def stretch(self, batch: int) -> range:
        return range(self.position(batch), self.position(batch + 1))

    def equal_weights(self, batch: int) -> list[tuple[range, int, int]]:
        """The batch in stretches, each with its samples' weight in the batch as a fraction."""
        whole = self.stretch(batch)
        if self.remainder is not None:
            return [(whole, 1, len(whole))]
        # Samples weighed more in the first run's short last micro-batch.
        ranks, width = self.batching.ranks, self.batching.width
        short = self.end // ranks % self.batching.batch_size
        edge = self.end - short * ranks
        return [
            (range(whole.start, min(whole.stop, edge)), 1, width),
            (range(max(whole.start, edge), whole.stop), self.batching.batch_size, width * short),
        ]


@dataclass(frozen=True)
class Deal:
    """The batches of all training loaders, for `size` ranks."""

    epochs: tuple[Epoch, ...]
    size: int
    limit: int  # the most samples in a share of a lone loader
    least: int = 1  # the fewest, since batch norm refuses a single sample

    @property
    def keeps_batches(self) -> bool:
        """Whether each rank can run the very batches of some of the first run's, and none waits."""
        first = self.epochs[0]
        ranks, batch_size = first.batching.ranks, first.batching.batch_size
        uncut = first.remainder is None and first.batching.width == ranks * batch_size
        return uncut and batch_size <= self.limit and ranks % self.size == 0

    def shares(self, batch: int, rank: int, loader: int = 0) -> list[Share]:
        if len(self.epochs) > 1 or self.keeps_batches:
            return self._shares_by_rank(batch, rank, loader)
        shares = []
        for stretch, numerator, denominator in self.epochs[0].equal_weights(batch):
            turns = ceil_div(len(stretch), self.size * self.limit)
            for turn in range(turns):
                dealt = stretch[len(stretch) * turn // turns : len(stretch) * (turn + 1) // turns]
                takers = max(1, min(self.size, len(dealt) // self.least))
                mine = dealt[rank::takers] if rank < takers else range(0)
                shares.append(Share(mine, self.size * len(mine) * numerator / denominator))
        return shares

    def most_turns(self) -> int:
        ends = {0, *(max(0, len(epoch) - 1) for epoch in self.epochs)}
        return max(len(self.shares(batch, 0)) for batch in ends)

    def next_epoch(self) -> "Deal":
        return replace(self, epochs=tuple(replace(e, remainder=None) for e in self.epochs))

    def _shares_by_rank(self, batch: int, rank: int, loader: int) -> list[Share]:
        """A share is a batch of one of the first run's ranks, or one of its equal pieces.

        So it takes the same fraction of every loader, as one loss over all of them needs. A rank
        takes neighbours, and thereby adds up their gradients as their host did.
        """
        ranks = self.epochs[0].batching.ranks
        stretches = [epoch.stretch(batch % max(1, len(epoch))) for epoch in self.epochs]
        common = math.gcd(*(len(stretch) // ranks for stretch in stretches))
        most = max(1, min(self.size, common // self.least))
        pieces = min(
            (count for count in range(1, most + 1) if common % count == 0),
            key=lambda count: ceil_div(ranks * count, self.size) / count,
        )
        total = ranks * pieces
        mine = range(ceil_div(total * rank, self.size), ceil_div(total * (rank + 1), self.size))
        shares = [Share(stretches[loader][piece::total], self.size / total) for piece in mine]
        return shares + [Share(range(0), 0.0)] * (ceil_div(total, self.size) - len(mine))


def share_out(sizes: list[int], size: int, rank: int, least: int) -> list[tuple[int, Share]]:
    """A rank's shares of ready-made batches of these `sizes`, each with the number of its batch.

    The batches weigh the same. They stay whole, except those of a last turn that has too few.
    """
    whole, left = divmod(len(sizes), size)
    found = [(number, range(sizes[number])) for number in range(rank * whole, (rank + 1) * whole)]
    if left:
        piece, among = divmod(rank, left)
        number = size * whole + among
        pieces = max(1, min(len(range(among, size, left)), sizes[number] // least))
        mine = range(sizes[number] * piece // pieces, sizes[number] * (piece + 1) // pieces)
        found.append((number, mine if piece < pieces else range(0)))
    return [(n, Share(mine, size * len(mine) / (sizes[n] or 1) / len(sizes))) for n, mine in found]
