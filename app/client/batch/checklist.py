"""Tracks which of an input's requests already have a result, in 25 bytes of memory per request."""

from array import array
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ray_epd.app.client.batch.inputs import BatchError, BatchRequest, Input, digest


class Checklist:
    def __init__(self, source: Input) -> None:
        """Reads all of the input. Raises BatchError if it has no request, or two with one `custom_id`."""
        self.source, self.input_id = source, f"{digest(str(source.path.resolve())):016x}"
        keys, digests, first_mistake, has_requests = array("Q"), array("Q"), "", False
        for entry in source.requests():
            keys.append(digest(entry.custom_id))
            digests.extend((entry.digest_v1, entry.digest))
            has_requests |= not entry.mistake
            first_mistake = first_mistake or (entry.mistake and f"; {entry.place}: {entry.mistake}")
        if not has_requests:
            raise BatchError(f"{source.path} has no requests{first_mistake}")
        order = np.argsort(keys)
        self._keys = np.asarray(keys)[order]
        self.digests = np.asarray(digests).reshape(-1, 2)[order]  # per request: its digests in formats 1 and 2
        self._has_result = np.zeros(len(keys), bool)
        if len(repeated := self._keys[1:][self._keys[1:] == self._keys[:-1]]):
            duplicates = (entry for entry in source.requests() if digest(entry.custom_id) == repeated[0])
            first, second = next(duplicates), next(duplicates)
            raise BatchError(f"{source.path}: {first.place} and {second.place} have the custom_id {first.custom_id!r}")

    def __len__(self) -> int:
        return len(self._keys)

    def digest_of(self, custom_id: str, version: int) -> int | None:
        """Returns the request's digest in this version of the output format, or None if the input lacks the request."""
        return None if (place := self._place(custom_id)) is None else int(self.digests[place, version - 1])

    def compare_with(self, earlier: NDArray[np.uint64]) -> None:
        """Detects requests that have changed since an earlier run, whose `digests` are given as `earlier`.

        A format 1 digest misses some changes to an image. If a request's format 1 digest is unchanged but its format 2
        digest is new, we overwrite the former with the latter. A result that was stored in format 1 then no longer
        matches the request.
        """
        old, new = self.digests.T
        has_changed = np.isin(old, earlier[:, 0]) & ~np.isin(new, earlier[:, 1])
        old[has_changed] = new[has_changed]

    def tick(self, custom_id: str) -> bool:
        """Marks the request as having a result. Returns False if it was marked already."""
        place = self._place(custom_id)
        is_first, self._has_result[place] = not self._has_result[place], True
        return is_first

    def missing(self) -> Iterator[BatchRequest]:
        """Reads the input again and yields the requests that have no result.

        Raises BatchError at a request that was added or changed after the first reading.
        """
        for entry in self.source.requests(self._is_done):
            first = self.digest_of(entry.custom_id, version=2)
            # A request that has become unreadable fails by itself, and does not stop the job.
            if first is None or (first != entry.digest and not entry.mistake):
                raise BatchError(f"the input has changed since the job began, at {entry.place}")
            yield entry

    def _is_done(self, custom_id: str) -> bool:
        return (place := self._place(custom_id)) is not None and bool(self._has_result[place])

    def _place(self, custom_id: str) -> int | None:
        key = np.uint64(digest(custom_id))
        place = int(self._keys.searchsorted(key))
        return place if place < len(self._keys) and self._keys[place] == key else None
