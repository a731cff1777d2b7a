"""One rank's device: when its queued work ends, and what the product's copies and events find there."""

import fcntl
import os
import struct
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from ray_epd.connectors.device import crossing
from ray_epd.connectors.ranks import embedding_rank

_STATE = struct.Struct("dq")  # when the device is free, and how many pieces of work it has been given
_WRITTEN_UP_TO = 4 << 20  # bytes; a worker's start looks at the values of one small embedding


def sleep_until(moment):
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)


class Timeline:
    """Work runs in the order in which it was queued, also that of other processes which share the device."""

    def __init__(self, path):
        self._file = os.open(path, os.O_RDWR | os.O_CREAT)
        self._threads = threading.Lock()
        self.done_at = 0.0  # all that this process has queued

    def queue(self, seconds, *, ready_at=0.0, not_done_before=0.0):
        """Returns when the work will be done, by the monotonic clock."""
        with self._threads:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            free_at, count = self._state()
            self.done_at = max(max(free_at, ready_at, time.monotonic()) + seconds, not_done_before)
            os.pwrite(self._file, _STATE.pack(self.done_at, count + 1), 0)
            fcntl.flock(self._file, fcntl.LOCK_UN)
            return self.done_at

    @property
    def count(self):
        return self._state()[1]

    def _state(self):
        return _STATE.unpack(os.pread(self._file, _STATE.size, 0) or bytes(_STATE.size))


def install(folder, name, times):
    """Gives torch a module for the `meta` device, and makes copies to and from it waits. Returns the model's stream."""
    model, upload, download = (Timeline(Path(folder, f"{name}.{part}")) for part in ("model", "upload", "download"))
    current = threading.local()

    class Stream:
        """A side stream. Its copies block their thread, so nothing is ever queued on it."""

        done_at = 0.0

        def __init__(self, device):
            pass

    class Event:
        def __init__(self, blocking):
            self._passes_at = 0.0

        def record(self):
            self._passes_at = getattr(current, "stream", model).done_at

        def synchronize(self):
            sleep_until(self._passes_at)

    def copy(source, target, batches):
        nbytes, is_download = 0, target.device.type == "cpu"
        for batch in batches:
            nbytes += batch.nbytes
            if is_download and len(batch) == 1 and batch.nbytes <= _WRITTEN_UP_TO:
                target.at(batch.target[0], batch.nbytes).zero_()
        sleep_until((download if is_download else upload).queue(times.copy(nbytes)))
        return nbytes

    torch.meta = SimpleNamespace(
        Stream=Stream,
        Event=Event,
        current_device=lambda: 0,
        set_device=lambda device: None,
        set_per_process_memory_fraction=lambda share, device: None,
        current_stream=lambda device: getattr(current, "stream", model),
        set_stream=lambda stream: setattr(current, "stream", stream),
    )
    crossing.copy = copy
    embedding_rank.pinned_bytes = lambda nbytes, device: torch.empty(nbytes, dtype=torch.uint8, device="meta")
    embedding_rank._read = lambda path, offset, into: sleep_until(upload.queue(times.copy(into.nbytes)))
    return model
