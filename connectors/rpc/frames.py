"""How a link's frames are laid out in its stream of bytes. `wire.py` says what they mean.

A frame is a length of 8 bytes, and then that many bytes. If the length's highest bit is set, the frame is an
*attachment* of the next frame without that bit. An attachment is never encoded, and is copied piece by piece, so that
megabytes of pixels do not block the event loop.
"""

import struct
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

PIECE_BYTES = 256 << 10  # the size of one write to the socket, so that a large message's progress can be seen

_LENGTH = struct.Struct("<Q")
_ATTACHMENT = 1 << 63


class Backlog:
    """The frames that the transport has not been given yet."""

    def __init__(self) -> None:
        self._parts: deque[bytes | memoryview] = deque()
        self.size = 0
        self.largest = 0  # the bytes of the largest frame, with its attachments, since the backlog was last empty

    def add(self, frame: bytes, attachments: Sequence[memoryview] = ()) -> None:
        """The attachments must not change until they have been sent."""
        before = self.size
        for attachment in attachments:
            self._add_in_pieces(attachment, _ATTACHMENT)
        if len(frame) < PIECE_BYTES:
            self._parts.append(_LENGTH.pack(len(frame)) + frame)
            self.size += _LENGTH.size + len(frame)
        else:
            self._add_in_pieces(memoryview(frame), 0)
        self.largest = max(self.largest if before else 0, self.size - before)

    def take(self) -> bytes | memoryview:
        """Removes and returns the bytes for one write: about `PIECE_BYTES`, or all if there are fewer."""
        parts, left_over = [], max(0, self.size - PIECE_BYTES)
        while self.size > left_over:
            parts.append(self._parts.popleft())
            self.size -= len(parts[-1])
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _add_in_pieces(self, data: memoryview, mark: int) -> None:
        self._parts.append(_LENGTH.pack(len(data) | mark))
        self._parts.extend(data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
        self.size += _LENGTH.size + len(data)


class Reader:
    def __init__(self, take: Callable[[bytearray, list[memoryview]], None]) -> None:
        """`take` is called with each whole frame and its attachments."""
        self._take = take
        self._received = bytearray()
        self._attachments: list[memoryview] = []
        self._unfilled = memoryview(b"")  # the rest of the last attachment

    def feed(self, data: bytes) -> None:
        received = self._received
        received += memoryview(data)[self._fill(data) :] if self._unfilled else data
        while len(received) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(received)
            if length & _ATTACHMENT:
                del received[: _LENGTH.size]
                self._unfilled = np.empty(length ^ _ATTACHMENT, np.uint8).data  # a bytearray would be zeroed at once
                self._attachments.append(self._unfilled)
                del received[: self._fill(received)]
            elif len(received) >= (end := _LENGTH.size + length):
                frame, attachments, self._attachments = received[_LENGTH.size : end], self._attachments, []
                del received[:end]
                self._take(frame, attachments)
            else:
                return

    def _fill(self, data: bytes | bytearray) -> int:
        """Copies as much of `data` as belongs to the last attachment, and returns how much that was."""
        count = min(len(data), len(self._unfilled))
        with memoryview(data) as source:
            self._unfilled[:count] = source[:count]
        self._unfilled = self._unfilled[count:] or memoryview(b"")  # even an empty slice would keep all of it alive
        return count
