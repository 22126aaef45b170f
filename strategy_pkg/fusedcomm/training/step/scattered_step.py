"""A sharded step whose gradients are sharded too, and stay in their buckets.

Between the reduction and the update, a parameter whose shard waits here has no `.grad`. Clipping
and unscaling only note a factor, which the update applies. Where the ranks share memory, even the
sum waits for the update: one kernel reads a shard from every rank's bucket, updates it, and writes
the new weights over those gradients. A norm or a scaler costs that one more pass.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedcomm import _core
from fusedcomm.comm import Communicator, Op
from fusedcomm.comm.native import DTYPE_CODES, kernels
from fusedcomm.training.reducer.buckets import Bucket, Scale
from fusedcomm.training.step.fused import Group, is_plain, laid_out_like
from fusedcomm.training.step.kinds import Closure, Update, evaluate
from fusedcomm.training.step.native_update import has_rule, next_step
from fusedcomm.training.step.sharding import ShardedStep, flat


class _Waiting(NamedTuple):
    gradient: Tensor  # shaped like the parameter, but valid only at this rank's place
    place: slice
    peers: list[int] | None  # where ranks share memory, the address of each one's `gradient`

    @property
    def shard(self) -> Tensor:
        return flat(self.gradient)[self.place]


class ScatteredStep(ShardedStep):
    """The methods that clip and unscale are collectives, and take in whole gradients too."""

    NATIVE_DTYPES = torch.float32, torch.float64

    def __init__(self, comm: Communicator, optimizer: Optimizer, op: Op, *args: Any) -> None:
        super().__init__(comm, optimizer, *args)
        self._op = op
        self._shards = weakref.WeakKeyDictionary[Bucket, tuple[Tensor, list[list[Tensor]]]]()
        self.discard()

    def discard(self) -> None:
        self._waiting: dict[Tensor, _Waiting] = {}
        self._scale: Scale = 1.0  # yet to be applied to them
        self._summed = False  # whether the shards with peers hold the sum, and not this rank's part
        self._squares: Tensor | None = None  # of all ranks' shards, before `_scale`
        self._members = {p for group in self._optimizer.param_groups for p in group["params"]}

    def shards(self, bucket: Bucket) -> list[list[Tensor]]:
        """By rank, the stretches of the bucket that are that rank's."""
        buffer, shards = self._shards.get(bucket, (None, []))
        if buffer is not bucket.flat:
            places = [self._partitions[parameter].places for parameter in bucket.parameters]
            pairs = list(zip(map(flat, bucket.views), places, strict=True))
            shards = [
                [view[by_rank[rank]] for view, by_rank in pairs if by_rank[rank].stop]
                for rank in range(self._comm.size)
            ]
            self._shards[bucket] = bucket.flat, shards
        return shards

    def receive(
        self, bucket: Bucket, positions: list[int], scale: Scale, peers: list[int] | None
    ) -> None:
        """With `peers`, the addresses of all ranks' buckets, nothing has been summed yet."""
        self._scale = scale
        for position in positions:
            parameter, view = bucket.parameters[position], bucket.views[position]
            parameter.grad = None
            if parameter not in self._members:
                continue
            place = self._partitions[parameter].places[self._comm.rank]
            offset = view.data_ptr() - bucket.flat.data_ptr()
            waiting = _Waiting(view, place, peers and [peer + offset for peer in peers])
            if view.dtype != parameter.dtype:
                wide = torch.empty_like(view, dtype=parameter.dtype)
                flat(wide)[place] = waiting.shard
                waiting = waiting._replace(gradient=wide)
            self._waiting[parameter] = waiting

    @torch.no_grad()
    def clip_by_norm(self, limit: float) -> None:
        norm = self.norm()
        whole = [p.grad for p in self._ordered() if p.grad is not None]
        norm = norm.hypot(nn.utils.get_total_norm(whole).to(norm))
        factor = (limit / (norm + 1e-6)).clamp(max=1)  # as torch's
        self._scale = self._scale * factor
        for gradient in whole:
            gradient.mul_(factor.to(gradient.device))

    @torch.no_grad()
    def clip_by_value(self, limit: float) -> None:
        self._add_loose()
        self._apply_scale()
        for waiting in self._waiting.values():
            waiting.shard.clamp_(-limit, limit)
        for parameter in self._members:
            if parameter.grad is not None:
                parameter.grad.clamp_(-limit, limit)

    @torch.no_grad()
    def unscale(self, unscale: Callable[[], None]) -> None:
        """Shows a scaler's `unscale` one more gradient, which stands for all ranks' shards."""
        norm = self.norm()
        stand_in = torch.ones((), dtype=torch.float32, device=norm.device)
        stand_in.grad = stand_in.where(norm.isfinite(), math.inf)
        self._optimizer.param_groups.append({"params": [stand_in]})
        try:
            unscale()
        finally:
            self._optimizer.param_groups.pop()
        self._scale = self._scale * stand_in.grad

    def run(self, optimizer: Optimizer, update: Update, closure: Closure) -> Any:
        loss = evaluate(closure)
        with torch.no_grad():
            self._add_loose()
            native = {
                parameter: group
                for group in optimizer.param_groups
                if self._fused and has_rule(optimizer, group)
                for parameter in group["params"]
                if self._suits_kernel(parameter)
            }
            if rest := [parameter for parameter in self._waiting if parameter not in native]:
                self._apply_scale()
            if native:
                self._update_natively(native)
        try:
            for parameter in rest:
                parameter.grad = self._waiting[parameter].gradient
            return super().run(optimizer, update, closure and (lambda: loss))
        finally:
            for parameter in rest:
                parameter.grad = None
            self._waiting = {}

    def _ordered(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _suits_kernel(self, parameter: Tensor) -> bool:
        waiting = self._waiting.get(parameter)
        return (
            waiting is not None
            and waiting.peers is not None
            and is_plain(parameter)
            and laid_out_like(parameter, waiting.gradient)
        )

    def _update_natively(self, groups: dict[Tensor, Group]) -> None:
        rank, size, threads = self._comm.rank, self._comm.size, torch.get_num_threads()
        scale = float(self._scale) / (size if self._op == "average" and not self._summed else 1)
        updates, copies = [], []
        for parameter, partition in self.partitions(groups).items():
            _, place, peers = self._waiting[parameter]
            assert peers is not None
            dtype, width = DTYPE_CODES[parameter.dtype], parameter.element_size()
            for block, part in partition.blocks:
                theirs = [peer + part.start * width for peer in peers]
                sources = [theirs[rank]] if self._summed else theirs
                stretch = dtype, block.numel(), sources, theirs[:rank] + theirs[rank + 1 :]
                rule, moments = next_step(groups[parameter], self.state[block], block, scale)
                updates.append((stretch, rule, block.data_ptr(), [m.data_ptr() for m in moments]))
            for begin, end in (0, place.start), (place.stop, parameter.numel()):
                source, target = peers[rank] + begin * width, partition.address + begin * width
                copies.append((dtype, end - begin, [source], [target]))
        label = f"the update of {len(groups)} sharded parameters"
        self._comm.barrier(label)
        _core.update_shards(kernels(), updates, threads)
        self._comm.barrier(label)
        _core.fold_shards(kernels(), copies, _core.OPS["sum"], False, threads)
        torch.autograd.graph.increment_version(list(groups))

    def _sum(self) -> float | None:
        """Completes the reduction. Returns the squares of the shards with peers, if it summed."""
        if self._summed or not any(waiting.peers for waiting in self._waiting.values()):
            return None
        stretches = []
        for gradient, place, peers in self._waiting.values():
            if peers:
                sources = [peer + place.start * gradient.element_size() for peer in peers]
                count, own = place.stop - place.start, sources[self._comm.rank]
                stretches.append((DTYPE_CODES[gradient.dtype], count, sources, [own]))
        self._comm.barrier("the sum of the sharded gradients")
        threads = torch.get_num_threads()
        squares = _core.fold_shards(kernels(), stretches, _core.OPS[self._op], True, threads)
        self._comm.barrier("the sum of the sharded gradients")
        self._summed = True
        return squares

    def norm(self) -> Tensor:
        """A collective. That of all ranks' shards, without the gradients that are whole."""
        self._add_loose()
        if self._squares is None:
            known = self._sum()
            shards = [w.shard for w in self._waiting.values() if known is None or not w.peers]
            device = self._ordered()[0].device
            wide = [shard.float() if shard.element_size() < 4 else shard for shard in shards]
            squares = nn.utils.get_total_norm(wide).to(device, torch.float64, non_blocking=True)
            self._squares = squares.square() + (known or 0)
            self._comm.allreduce([self._squares], "sum", "the norm of the sharded gradients")
        return self._squares.sqrt() * self._scale

    def _apply_scale(self) -> None:
        self._sum()
        scale, self._scale, self._squares = self._scale, 1.0, None
        if isinstance(scale, Tensor) or scale != 1:
            for waiting in self._waiting.values():
                waiting.shard.mul_(scale)

    def _add_loose(self) -> None:
        """What reached a parameter after its bucket had left has been reduced whole."""
        if twice := [parameter for parameter in self._waiting if parameter.grad is not None]:
            self._apply_scale()
        for parameter in twice:
            waiting, late, parameter.grad = self._waiting[parameter], parameter.grad, None
            assert late is not None
            alike = torch.empty_like(waiting.gradient).copy_(late.to_dense())
            waiting.shard.add_(flat(alike)[waiting.place])
