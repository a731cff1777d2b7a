"""A strict stand-in for a GPU or NPU, under torch's own API, so that the code under test is the code that ships.

Its tensors are CPU memory, but work on them is only queued. A stream runs no further than somebody's wait demands, so
a missing wait reads or overwrites the wrong bytes every time. Fresh memory is filled with JUNK, and an operation that
is not modelled raises. Not modelled: torch's allocator handing out memory that another stream still uses.
"""

import threading
import time
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import torch

CUDA, NPU = "cuda", torch._C._get_privateuse1_backend_name()  # "npu" only where torch has loaded torch_npu
JUNK = 0xCD
_STREAMS = 32  # for each device and priority, dealt out in turn
_HANG_S = 20
_VIEWS = {"view", "narrow", "split", "chunk", "transpose", "permute", "flatten", "unbind", "set_", "__getitem__"}
_FACTS = {"__get__", "__len__", "data_ptr", "untyped_storage", "numel", "stride", "element_size", "is_contiguous"}


class Crossing(NamedTuple):
    to_device: bool
    nbytes: int
    pinned: bool


class Stream:
    def __init__(self, pretend, index):
        self.pretend, self.index = pretend, index
        self._queue, self.queued = deque(), 0

    def put(self, work):
        """`work` returns False for as long as it cannot finish."""
        with self.pretend.lock:
            self._queue.append(work)
            self.queued += 1

    def run(self, until):
        """Whether that many pieces of work are done."""
        with self.pretend.lock, torch.inference_mode():
            while self.queued - len(self._queue) < until:
                if self._queue[0]() is False:
                    return False
                self._queue.popleft()
        return True

    def block(self, until):
        self.pretend.waits[threading.current_thread()] += 1
        deadline = time.monotonic() + _HANG_S
        while not self.run(until):
            assert time.monotonic() < deadline, "the device hangs"
            time.sleep(0.001)

    def wait_event(self, event):
        self.put(event.passed)


class Event:
    def __init__(self, pretend):
        self._pretend, self._stream, self._position = pretend, None, 0

    def record(self, stream=None):
        self._stream = stream or self._pretend.current_stream()
        self._position = self._stream.queued

    def passed(self):
        return self._stream is None or self._stream.run(self._position)

    def query(self):
        self._pretend.open_context()
        return self.passed()

    def synchronize(self):
        self._pretend.open_context()
        if self._stream is not None:
            self._stream.block(self._position)


class Pretend:
    """Also stands for the module `torch.cuda` or `torch.npu`."""

    def __init__(self, kind):
        self.kind, self.lock = kind, threading.RLock()
        self.contexts = set()  # the devices on which this process has taken a context's memory
        self.crossings = []  # the copies between host and device
        self.waits, self.kernels = Counter(), Counter()  # by thread
        self.streams_taken = 0
        self._thread, self._streams, self._turns = threading.local(), {}, {}

    def device(self, index):
        return torch.device(self.kind, index)

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def entered_device(self):
        """None in a thread that has not chosen one."""
        return getattr(self._thread, "device", None)

    def set_device(self, device):
        self._thread.device = device.index
        self.open_context()

    def open_context(self):
        self.contexts.add(self.current_device())

    def Stream(self, device=None, priority=0):
        index = self.current_device() if device is None else device.index
        self.streams_taken += 1
        return self._stream(index, priority, next(self._turns.setdefault((index, priority), count())) % _STREAMS)

    def Event(self, blocking=False):
        return Event(self)

    def set_stream(self, stream):
        self._thread.device = stream.index
        vars(self._thread)[f"stream {stream.index}"] = stream

    def current_stream(self, device=None):
        index = self.current_device() if device is None else device.index
        self.contexts.add(index)
        return vars(self._thread).get(f"stream {index}") or self._stream(index, 0, "default")

    def synchronize(self, device=None):
        for stream in list(self._streams.values()):
            stream.block(stream.queued)

    def adopt(self, tensor, device):
        """The same memory, as if it had been on the device all along."""
        adopted = tensor.as_subclass(_OnDevice)
        adopted.pretend, adopted.where = self, device
        return adopted

    def forget_counts(self):
        for counts in (self.crossings, self.waits, self.kernels):
            counts.clear()

    def launch(self, device, kernel):
        self.kernels[threading.current_thread()] += 1
        self.current_stream(device).put(lambda: kernel() is not None or True)

    def _stream(self, *key):
        return self._streams.setdefault(key, Stream(self, key[0]))

    def _empty(self, *size, device=None, pin_memory=False, _real=torch.empty, **options):
        on_device = device is not None and torch.device(device).type == self.kind
        tensor = _real(*size, device=None if on_device else device, **options)
        if on_device or pin_memory:
            tensor.view(-1).view(torch.uint8).fill_(JUNK)
        if pin_memory:
            self.open_context()
            tensor.untyped_storage().pinned = True
        return self.adopt(tensor, device) if on_device else tensor

    def _to(self, tensor, *args, non_blocking=False, _real=torch.Tensor.to, **options):
        if not (args and isinstance(args[0], torch.device) and self.kind in (args[0].type, tensor.device.type)):
            return _real(tensor, *args, non_blocking=non_blocking, **options)
        if args[0] == tensor.device:
            return tensor
        return self._empty(tensor.shape, dtype=tensor.dtype, device=args[0]).copy_(tensor, non_blocking=non_blocking)


def raw(tensor):
    """What is in a tensor's memory just now, whatever is still queued."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


class _OnDevice(torch.Tensor):
    device = property(lambda self: self.where)

    def __repr__(self):
        return f"{tuple(self.shape)} on {self.where}"

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, cls))
        if name in _FACTS | _VIEWS:
            assert not any(isinstance(value, torch.Tensor) for value in args[1:]), "indexing by a tensor is a kernel"
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
            if name in _FACTS:
                return result
            if isinstance(result, torch.Tensor):
                return first.pretend.adopt(raw(result), first.where)
            return tuple(first.pretend.adopt(raw(part), first.where) for part in result)
        if name not in _OPERATIONS:
            raise NotImplementedError(f"the pretend device has no `{name}`")
        return _OPERATIONS[name](*args, **kwargs)


def _copy(target, source, non_blocking=False):
    on_device = target if isinstance(target, _OnDevice) else source
    pretend, device = on_device.pretend, on_device.device
    if target.device == source.device:
        pretend.launch(device, lambda: raw(target).copy_(raw(source)))
        return target
    host = source if on_device is target else target
    assert host.device.type == "cpu", "a copy between two devices"
    pinned = getattr(host.untyped_storage(), "pinned", False)
    pretend.crossings.append(Crossing(on_device is target, host.nbytes, pinned))
    (stream := pretend.current_stream(device)).put(lambda: raw(target).copy_(raw(source)) is not None)
    if not (pinned and non_blocking):
        stream.block(stream.queued)
    return target


def _by_index(*tensors):
    assert len({tensor.device for tensor in tensors}) == 1, "the tensors of a kernel are on one device"
    assert all(tensor.is_contiguous() for tensor in tensors), "Ascend would first copy the whole tensor"


def _index_select(source, dim, index, out=None):
    if out is None:
        out = torch.empty((len(index), *source.shape[1:]), dtype=source.dtype, device=source.device)
    _by_index(source, index, out)
    source.pretend.launch(source.device, lambda: torch.index_select(raw(source), dim, raw(index), out=raw(out)))
    return out


def _index_copy(target, dim, index, source):
    _by_index(target, index, source)
    target.pretend.launch(target.device, lambda: raw(target).index_copy_(dim, raw(index), raw(source)))
    return target


def _contiguous(tensor):
    if tensor.is_contiguous():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


_OPERATIONS = {
    "copy_": _copy,
    "index_select": _index_select,
    "index_copy_": _index_copy,
    "contiguous": _contiguous,
    "cpu": lambda tensor: tensor.to(torch.device("cpu")),
}


@contextmanager
def pretend_device(kind, index=3):
    """This thread becomes a model's: on device `index`, and on a stream from the pool, as in vLLM."""
    pretend = Pretend(kind)
    with ExitStack() as patches:
        patches.enter_context(patch.object(torch, "get_device_module", lambda device: pretend))
        patches.enter_context(patch.object(torch, "empty", pretend._empty))
        patches.enter_context(patch.object(torch.Tensor, "to", partialmethod(partial(pretend._to))))
        pretend.set_device(pretend.device(index))
        pretend.set_stream(pretend.Stream())
        yield pretend
