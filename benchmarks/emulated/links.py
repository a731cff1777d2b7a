"""Importing this module gives a process a working RDMA card, whose reads take their bytes' time and move none.

Ray imports it in each of its workers, and `rank.py` in each rank. So it imports little itself.
"""

import asyncio
import os
import sys
import threading
import time
from types import SimpleNamespace

from benchmarks.emulated import settings
from ray_epd.connectors.transports import rdma, trial


class TransferEngine:
    """As much of Mooncake's as `connectors/transports/mooncake.py` calls. Reads share the one card."""

    def __init__(self):
        from benchmarks.emulated import true_times

        self._seconds, self._card = true_times.link, threading.Lock()

    def initialize(self, *_):
        return 0

    def get_rpc_port(self):
        return os.getpid()  # nothing listens; it only tells the ranks apart

    def batch_register_memory(self, addresses, sizes):
        return 0

    def batch_transfer_sync_read(self, endpoint, targets, sources, sizes):
        with self._card:
            time.sleep(self._seconds(settings.current(), sum(sizes)))
        return 0


sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=TransferEngine)
rdma.missing = lambda: None
rdma.trial = lambda host, device: None
trial.Trial.open = lambda *_: asyncio.sleep(0)  # p2p is not emulated, so there is no choice to time
