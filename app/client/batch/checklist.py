"""Which requests an input has, and which of them have a result. It keeps 25 bytes for each."""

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
        self.digests = np.asarray(digests).reshape(-1, 2)[order]  # each request's, in formats 1 and 2
        self._has_result = np.zeros(len(keys), bool)
        if len(repeated := self._keys[1:][self._keys[1:] == self._keys[:-1]]):
            twins = (entry for entry in source.requests() if digest(entry.custom_id) == repeated[0])
            first, second = next(twins), next(twins)
            raise BatchError(f"{source.path}: {first.place} and {second.place} have the custom_id {first.custom_id!r}")

    def __len__(self) -> int:
        return len(self._keys)

    def digest_of(self, custom_id: str, version: int) -> int | None:
        """None if the input has no such request."""
        return None if (place := self._place(custom_id)) is None else int(self.digests[place, version - 1])

    def compare_with(self, earlier: NDArray[np.uint64]) -> None:
        """Takes the `digests` of an earlier run. No result in format 1 then fits a request that has changed since."""
        old, new = self.digests.T
        has_changed = np.isin(old, earlier[:, 0]) & ~np.isin(new, earlier[:, 1])
        old[has_changed] = new[has_changed]

    def tick(self, custom_id: str) -> bool:
        """Notes that it has a result, and returns whether that is its first."""
        place = self._place(custom_id)
        is_first, self._has_result[place] = not self._has_result[place], True
        return is_first

    def missing(self) -> Iterator[BatchRequest]:
        """Reads the input again. Raises BatchError at a request that was not there when it was first read."""
        for entry in self.source.requests(self._is_done):
            first = self.digest_of(entry.custom_id, version=2)
            if first is None or (first != entry.digest and not entry.mistake):  # what has become unreadable fails alone
                raise BatchError(f"the input has changed since the job began, at {entry.place}")
            yield entry

    def _is_done(self, custom_id: str) -> bool:
        return (place := self._place(custom_id)) is not None and bool(self._has_result[place])

    def _place(self, custom_id: str) -> int | None:
        key = np.uint64(digest(custom_id))
        place = int(self._keys.searchsorted(key))
        return place if place < len(self._keys) and self._keys[place] == key else None
