"""Streams and events as strict as CUDA's, for the emulation.

A stream is a queue. Our kernels, NCCL's stand-in and events are put on it, and run only when the
host waits for something or after a lag, in a seeded order that obeys nothing but events. torch's
own operations cannot be queued, so each one waits for the current stream, and for no other.

Memory is never reused while work is queued, so a missing `record_stream` does not show here.
"""

import contextlib
import ctypes
import random
import threading
import time
from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from fusedcomm._torch_private import storage_users

_LAG_SECONDS = 0.02
_streams = []
_lock = threading.RLock()
_order = random.Random(0)
_thread = threading.local()
threads_with_a_device = set()  # any other would work on the first GPU


class Stream:
    def __init__(self, device=None):
        self.handle, self.queue = len(_streams), deque()
        _streams.append(self)

    def put(self, work):
        """`work` returns False for as long as it cannot end, and is then tried again."""
        self.queue.append((time.monotonic(), work))

    def wait_event(self, event):
        self.put(event.reached)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def synchronize(self):
        if self.queue and not getattr(_thread, "is_device", False):
            self.record_event().synchronize()


class Event:
    def __init__(self):
        self.reached = lambda: True

    def record(self, stream):
        flag = threading.Event()
        self.reached = flag.is_set
        stream.put(flag.set)

    def query(self):
        return self.reached()

    def synchronize(self):
        while not self.reached():
            if not _step(0):
                time.sleep(0.0002)


DEFAULT = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", DEFAULT)


@contextlib.contextmanager
def stream(chosen):
    before, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = before


def set_stream(chosen):
    _thread.stream = chosen


def set_device(device):
    threads_with_a_device.add(threading.current_thread().name)


def synchronize(device=None):
    for each in _streams.copy():
        each.synchronize()


def occupy(seconds):
    """Keeps the current stream busy, as a long kernel would."""
    end = time.monotonic() + seconds
    current_stream().put(lambda: time.monotonic() > end)


def _step(lag):
    """Runs one piece of work that has been queued for this long. Returns whether there was any."""
    with _lock:
        now = time.monotonic()
        due = [each for each in _streams if each.queue and now - each.queue[0][0] >= lag]
        _thread.is_device = True
        try:
            for each in _order.sample(due, len(due)):
                if each.queue[0][1]() is not False:
                    each.queue.popleft()
                    return True
        finally:
            _thread.is_device = False
    return False


class _InStreamOrder(TorchDispatchMode):
    _kept = {}  # storages, since a queued kernel has only their addresses

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.is_view:  # which `to` and `reshape` are only where they need not copy
            idle = not current_stream().queue  # asked first, since it may drain during a copy
            result = function(*arguments, **options or {})
            if idle or all(torch._C._is_alias_of(v, arguments[0]) for v in tree_leaves(result)):
                return self._keep(result)
        if "empty" not in function.__name__:
            current_stream().synchronize()
        return self._keep(function(*arguments, **options or {}))

    def _keep(self, result):
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
                storage = tensor.untyped_storage()
                self._kept[id(storage)] = storage
        return result

    @classmethod
    def release(cls):
        unused = [key for key, storage in cls._kept.copy().items() if storage_users(storage) == 1]
        if not any(each.queue for each in _streams):
            for key in unused:
                del cls._kept[key]


def _run_device():
    for turn in range(2**62):
        if not _step(_LAG_SECONDS):
            time.sleep(0.002)
            if turn % 100 == 0:
                _InStreamOrder.release()


def on_the_host(function):
    """For a thread that does a part of some queued work, and so must not wait for streams."""
    return _disable_current_modes()(function)


def waiting(function):
    """For a way of reading tensors that is not one of torch's operations."""

    def after_the_stream(*arguments, **options):
        current_stream().synchronize()
        return function(*arguments, **options)

    return after_the_stream


def install(library, seed):
    """For the rest of this process. `library` is the path of the emulated kernels."""
    _order.seed(seed)
    threading.Thread(target=_run_device, name="device", daemon=True).start()

    runtime = ctypes.PyDLL(library)
    runtime.run_queued.argtypes, runtime.run_queued.restype = [ctypes.c_void_p], None
    DEFAULT.kept_alive = hook = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_void_p)(
        lambda handle, work: _streams[handle].put(lambda: runtime.run_queued(work))
    )
    runtime.queue_through(hook)

    run = threading.Thread.run

    def run_in_order(thread):
        with _InStreamOrder():
            run(thread)

    threading.Thread.run = run_in_order
    _InStreamOrder().__enter__()
    torch.Tensor.tolist = waiting(torch.Tensor.tolist)
