"""From a user's tensors to a request, and from its outputs back into autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedcomm.comm import streams
from fusedcomm.ops.compression import Compression, Compressor
from fusedcomm.ops.convention import OURS, Convention
from fusedcomm.ops.engine import Engine
from fusedcomm.ops.gradients import Forward, input_gradients, needs_inputs
from fusedcomm.ops.request import DTYPE_NAMES, Collective, Request


class NamedOp(NamedTuple):
    """A named op, apart from its tensors."""

    engine: Engine
    collective: Collective
    name: str | None = None
    compression: Compressor = Compression.none
    # Turns the outputs and the ranks' extents into what the user gets.
    present: Callable[[list[Tensor], Sequence[Any]], Any] | None = None


class PendingOp:
    """An op that has been submitted. Its tensors must be left alone until `result` returns.

    In place, a leaf is overwritten as under `no_grad`, and any other tensor stays differentiable.
    """

    def __init__(
        self,
        op: NamedOp,
        tensors: Sequence[Tensor],
        convention: Convention = OURS,
        *,
        in_place: bool = False,
        grouped: bool = True,
        attended: bool = False,
    ) -> None:
        self._op, self._convention, self._grouped = op, convention, grouped
        self._targets = tensors if in_place else None
        self._contexts: Sequence[Any] = ()
        self._tracked: Sequence[Tensor] = ()
        self._outputs: list[Tensor] | None = None
        try:
            self._request = self._prepare(tensors, in_place)
            op.engine.submit(self._request, op.name, attended)
        except ValueError as error:
            channel = op.engine.channel
            what = op.collective.kind + (f" {op.name!r}" if op.name else "")
            raise convention.refusal(
                f"{what} on rank {channel.job_ranks[channel.rank]}: {error}."
            ) from None

    def done(self) -> bool:
        return self._request.done

    def result(self) -> Any:
        request, op = self._request, self._op
        if self._outputs is None:
            op.engine.wait(request)
            if request.error is not None:
                raise self._convention.failure(request.error)
            self._outputs = self._finish()
        if op.present is not None:
            return op.present(self._outputs, request.extents)
        return self._outputs if self._grouped else self._outputs[0]

    def _prepare(self, tensors: Sequence[Tensor], in_place: bool) -> Request:
        op = self._op
        # Before an in-place op scales tensors that the op of the same name may be using.
        op.engine.require_free(op.name)
        for tensor in tensors:
            _check(tensor, in_place)
        if op.compression is not Compression.none:
            pairs = [op.compression.compress(tensor) for tensor in tensors]
            tensors, self._contexts = [t for t, _ in pairs], [context for _, context in pairs]
            in_place = False
        if any(tensor.requires_grad for tensor in tensors):
            leaves = self._targets is not None and all(t.is_leaf for t in self._targets)
            if torch.is_grad_enabled() and not leaves:
                # Backward may need the values that an in-place op overwrites.
                self._tracked = [tensor.clone() for tensor in tensors] if in_place else tensors
                in_place = False
            tensors = [tensor.detach() for tensor in tensors]
        return op.collective.prepare(op.engine.channel, list(tensors), in_place)

    def _finish(self) -> list[Tensor]:
        op, request = self._op, self._request
        outputs = request.outputs
        if request.marks:
            streams.follow(request.marks, outputs)
        op.collective.finish(outputs)
        if self._tracked or self._contexts:
            with torch.set_grad_enabled(bool(self._tracked)):
                return self._attach(outputs)
        if self._targets is None:
            return outputs
        torch.autograd.graph.increment_version(self._targets)
        return list(self._targets)

    def _attach(self, outputs: list[Tensor]) -> list[Tensor]:
        if self._tracked:
            outputs = list(_Attach.apply(self._op, self._convention, self._request, *self._tracked))
        if self._contexts:
            outputs = list(map(self._op.compression.decompress, outputs, self._contexts))
        if self._targets is None:
            return outputs
        for target, output in zip(self._targets, outputs, strict=True):
            if target.is_leaf:
                target.detach().copy_(output.detach())
            else:
                target.copy_(output)
        return list(self._targets)


class _Attach(torch.autograd.Function):
    """Makes a finished request's outputs depend on its inputs."""

    @staticmethod
    def forward(
        ctx: Any, op: NamedOp, convention: Convention, request: Request, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.engine, ctx.convention, ctx.name = op.engine, convention, request.name
        shapes = [tensor.shape for tensor in inputs]
        ctx.facts = Forward(op.collective, op.engine.channel, request.extents, shapes)
        # Merely reading saved tensors would rule out a second backward pass, for another output.
        ctx.saves = convention.true_gradients and needs_inputs(op.collective)
        if ctx.saves:
            ctx.save_for_backward(*inputs)
        return tuple(request.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def run(collective: Collective, tensors: Sequence[Tensor]) -> list[Tensor]:
            op = NamedOp(ctx.engine, collective, f"gradient of {ctx.name}")
            outputs: list[Tensor] = PendingOp(op, tensors, ctx.convention, attended=True).result()
            return outputs

        exact = ctx.convention.true_gradients
        found = input_gradients(
            ctx.facts, run, gradients, ctx.saved_tensors if ctx.saves else (), exact
        )
        return None, None, None, *found


def _check(tensor: Tensor, in_place: bool) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.dtype not in DTYPE_NAMES or tensor.is_meta:
        hint = "; use sparse_allreduce_async" if tensor.is_sparse else ""
        raise ValueError(
            f"cannot send a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}{hint}"
        )
    if in_place and not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in axes):
            raise ValueError("an expanded tensor cannot hold a result; clone() it first")
