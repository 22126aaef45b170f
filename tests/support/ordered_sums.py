"""The order of a deterministic sum, written out, and a check of any communicator against it."""

import torch

from fusedcomm.comm.ordered_sum import sum_in_order
from fusedcomm.comm.tree import Order, join, leaf
from fusedcomm.lightning.ranks.placement import hosted

# Leaves, elements and dtype. The longest takes several chunks between hosts.
SUMS = [(4, 1, torch.float32), (7, 1001, torch.bfloat16), (13, 50, torch.complex64)]
SUMS += [(11, 3_400_003, torch.float32), (8, 77, torch.float16), (5, 0, torch.float64)]


def pairwise_sum(terms):
    while len(terms) > 1:
        terms = [sum(terms[at + 1 : at + 2], terms[at]) for at in range(0, len(terms), 2)]
    return terms[0]


def check_sums(comm, device, sums=SUMS):
    for leaves, count, dtype in sums:
        terms = torch.randn(leaves, count, dtype=dtype, generator=torch.Generator().manual_seed(0))
        spans = (hosted(leaves, comm.size, rank) for rank in range(comm.size))
        nodes = [list(join(map(leaf, span), leaves).left) for span in spans]
        height, want = max(map(len, nodes)), pairwise_sum(list(terms)) * 0.375
        for shared in False, True:
            size = height * count
            rows = (
                comm.allocate(size, dtype, device) if shared else terms.new_empty(size).to(device)
            )
            rows = rows.view(height, count).fill_(torch.nan)
            for row, node in zip(rows, nodes[comm.rank], strict=False):
                row.copy_(pairwise_sum(list(terms[node.start : node.stop])))
            sum_in_order(comm, Order(nodes, 0.375), rows, "a test", shared)
            assert torch.equal(rows[0].cpu(), want), (leaves, count, dtype, shared)
