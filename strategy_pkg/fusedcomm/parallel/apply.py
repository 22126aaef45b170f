"""Runs replicas at the same time, each on a thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fusedcomm.comm.memory import HOST
from fusedcomm.parallel.batches import Device, as_device, gather, move, scatter
from fusedcomm.parallel.replicas import replicate


def parallel_apply(
    modules: Sequence[nn.Module], inputs: Sequence[Any], devices: Sequence[Device] | None = None
) -> list[Any]:
    """A tuple input is positional arguments. With `devices`, each output lands on its device."""
    if len(inputs) != len(modules) or (devices is not None and len(devices) != len(modules)):
        raise ValueError(f"{len(modules)} modules need as many inputs, and devices if given.")
    places = [_home(m) for m in modules] if devices is None else [as_device(d) for d in devices]
    with ThreadPoolExecutor(max(1, len(modules)), "fusedcomm replica") as pool:
        futures = [
            pool.submit(_in_callers_modes(module, place), *(x if type(x) is tuple else (x,)))
            for module, x, place in zip(modules, inputs, places, strict=True)
        ]
    for number, (future, place) in enumerate(zip(futures, places, strict=True)):
        if (error := future.exception()) is not None:
            raise _named(error, f"Replica {number} on device {place} failed: {error}") from error
    outputs = [future.result() for future in futures]
    return outputs if devices is None else list(map(move, outputs, places))


def data_parallel(
    module: nn.Module,
    inputs: Any,
    devices: Sequence[Device] | None = None,
    output_device: Device | None = None,
    dim: int = 0,
) -> Any:
    """`module(inputs)`, with the batch split over `devices`: by default all GPUs, or the CPU."""
    if devices is None:
        devices = [*range(torch.accelerator.device_count())] or [HOST]
    parts = scatter(inputs, devices, dim)
    used = devices[: len(parts)]
    replicas = replicate(module, used)
    outputs = parallel_apply(replicas, parts, used)
    # As in torch's DataParallel, running statistics follow the first replica.
    with torch.no_grad():
        for own, updated in zip(module.buffers(), replicas[0].buffers(), strict=True):
            if module.training and not torch.equal(own, updated.to(own.device)):
                own.copy_(updated)
    return gather(outputs, devices[0] if output_device is None else output_device, dim)


def _home(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), HOST)


def _in_callers_modes(module: nn.Module, device: torch.device) -> Callable[..., Any]:
    """Grad mode, autocast and the current stream belong to a thread, so they are handed over."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    accelerator = torch.accelerator.current_accelerator() or HOST
    kinds = filter(torch.is_autocast_enabled, {HOST.type, accelerator.type})
    autocasts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
    has_streams = device.type == accelerator.type != HOST.type
    stream = torch.accelerator.current_stream(device) if has_streams else None

    def call(*args: Any) -> Any:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(inference))
            modes.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in autocasts:
                modes.enter_context(torch.autocast(kind, dtype))
            if stream is not None:
                torch.accelerator.set_stream(stream)  # and its device, for this short-lived thread
            return module(*args)

    return call


def _named(error: BaseException, message: str) -> BaseException:
    try:
        return type(error)(message)
    except Exception:  # a class whose constructor wants more than a message
        return RuntimeError(message)
