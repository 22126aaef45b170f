"""One rank's share of several tensors that lie end to end, as Adasum's kernels need to see it."""

import itertools
from collections.abc import Sequence

import torch

from fusedcomm.comm.cuda import system

ALIGNMENT = 8  # elements; Level::kAlignment
_TILE = 2**14  # elements, which one block of threads works through


class Shard:
    """Each tensor is padded with zeros to the alignment, and the whole is cut into equal shards."""

    def __init__(self, counts: Sequence[int], rank: int, size: int, device: torch.device) -> None:
        edges = list(itertools.accumulate((_padded(count) for count in counts), initial=0))
        self.offsets = edges[:-1]
        self.columns = _padded(-(-edges[-1] // size))
        inside = [min(max(edge - rank * self.columns, 0), self.columns) for edge in edges]
        self.stretches = list(itertools.pairwise(inside))  # each tensor's columns, maybe none
        tiles, first_tiles = [], [0]
        for tensor, (begin, end) in enumerate(self.stretches):
            tiles += [(tensor, at, min(at + _TILE, end)) for at in range(begin, end, _TILE)]
            first_tiles.append(len(tiles))
        self.tiles, self.first_tiles = (
            system.upload(torch.tensor(table, dtype=torch.int64, device="cpu"), device)
            for table in (tiles, first_tiles)
        )


def _padded(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
