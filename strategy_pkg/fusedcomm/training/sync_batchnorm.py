"""Batch normalisation over the batches of all ranks, on any device."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.lazy import LazyModuleMixin

from fusedcomm._torch_private import BatchNorm
from fusedcomm.comm import Communicator

GetCommunicator = Callable[[], Communicator]


class SyncBatchNorm(BatchNorm):
    """In training, forward and backward are blocking collectives on `get_comm()`.

    The ranks' batches may differ in size, and may be empty. To pickle the layer, `get_comm` must
    be picklable, as a module-level function is.
    """

    def __init__(self, *args: Any, get_comm: GetCommunicator, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.get_comm = get_comm

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm expects a shape of [batch, {self.num_features}, ...], "
                f"not {list(input.shape)}."
            )

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or (comm := self.get_comm()).size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        count, mean, variance = _moments(comm, input.detach())
        if count == 1:
            raise ValueError("SyncBatchNorm needs more than 1 value per channel over all ranks.")
        if self.track_running_stats:
            self._track(count, mean, variance)
        statistics = count, mean, (variance + self.eps).rsqrt()
        return cast(Tensor, _Normalise.apply(input, self.weight, self.bias, statistics, comm))

    def _track(self, count: int, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        if count:
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            unbiased = variance * (count / (count - 1))
            self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
            self.running_var.lerp_(unbiased.to(self.running_var.dtype), share)


def convert_sync_batchnorm(module: nn.Module, get_comm: GetCommunicator) -> nn.Module:
    """Synchronises every batch norm in `module`, in place, and returns `module`.

    A layer only changes its class, so parameters, hooks and references to it all stay valid.
    """
    for name, layer in module.named_modules():
        if not isinstance(layer, BatchNorm) or isinstance(layer, SyncBatchNorm):
            continue
        if isinstance(layer, LazyModuleMixin):
            raise ValueError(f"Run a batch through the lazy batch norm {name!r} before syncing it.")
        if type(layer).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward):
            raise ValueError(
                f"The batch norm {name!r} is a {type(layer).__name__}, whose own forward() would "
                "be lost by syncing it. Derive that class from fusedcomm.SyncBatchNorm."
            )
        vars(layer).update(get_comm=get_comm, unsynced_class=type(layer))
        layer.__class__ = SyncBatchNorm
    return module


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Undoes `convert_sync_batchnorm`, in place, and returns `module`."""
    for layer in module.modules():
        if "unsynced_class" in vars(layer):
            del vars(layer)["get_comm"]
            layer.__class__ = vars(layer).pop("unsynced_class")
    return module


def _moments(comm: Communicator, input: Tensor) -> tuple[int, Tensor, Tensor]:
    """The number of values in each channel over all ranks, their mean and their variance."""
    wide = _widen(input)
    mine = wide.new_zeros(3, input.shape[1], dtype=torch.float64)
    if input.numel():
        mine[0] = input.numel() // input.shape[1]
        mine[1], mine[2] = torch.var_mean(wide, _other_dims(input), correction=0)
    everyone = mine.new_empty(comm.size, *mine.shape)
    comm.allgather([[part] for part in everyone], [mine], "SyncBatchNorm forward")
    counts, variances, means = everyone.unbind(1)
    count = int(counts[:, 0].sum())
    shares = counts / max(count, 1)
    mean = (shares * means).sum(0)
    # Pooling variances about each rank's own mean avoids the cancellation in E[x²] - E[x]².
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return count, mean.to(wide.dtype), variance.to(wide.dtype)


class _Normalise(torch.autograd.Function):
    """The gradients of weight and bias are this rank's own, to be reduced like any other."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: tuple[int, Tensor, Tensor],
        comm: Communicator,
    ) -> Tensor:
        ctx.count, mean, inverse_std = statistics
        ctx.comm = comm
        ctx.save_for_backward(input, weight, mean, inverse_std)
        gain = inverse_std if weight is None else inverse_std * weight
        output = (_widen(input) - _spread(mean, input)).mul_(_spread(gain, input))
        return (output if bias is None else output.add_(_spread(bias, input))).to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std = ctx.saved_tensors
        gradient, dims = _widen(gradient), _other_dims(input)
        normal = (_widen(input) - _spread(mean, input)).mul_(_spread(inverse_std, input))
        of_weight, of_bias = (gradient * normal).sum(dims), gradient.sum(dims)
        totals = torch.stack([of_weight, of_bias])
        ctx.comm.allreduce([totals], "sum", "SyncBatchNorm backward")
        slope, offset = (_spread(total / max(ctx.count, 1), input) for total in totals)
        gain = inverse_std if weight is None else inverse_std * weight
        of_input = normal.mul_(-slope).add_(gradient).sub_(offset).mul_(_spread(gain, input))
        results = of_input, of_weight, of_bias, None, None
        return tuple(
            r if need else None for r, need in zip(results, ctx.needs_input_grad, strict=True)
        )


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(per_channel: Tensor, input: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (input.dim() - 2))
