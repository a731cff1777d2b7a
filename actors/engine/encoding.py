"""Encodes vLLM's objects as vLLM does between its own processes."""

import threading
from typing import Any

from vllm.v1.serial_utils import MsgpackEncoder

from ray_epd.connectors.messages import Frames

# Each thread keeps one MsgpackEncoder, since it is not thread-safe. It has a reference cycle, so a new one for each
# call would be left to the garbage collector, whose runs stall every stream of the process.
_of_thread = threading.local()


def encode(value: Any) -> Frames:
    if not hasattr(_of_thread, "encoder"):
        _of_thread.encoder = MsgpackEncoder()
    return list(_of_thread.encoder.encode(value))
