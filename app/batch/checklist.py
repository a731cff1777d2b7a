"""Which requests an input has, and which of them have a result. It keeps 17 bytes for each."""

from array import array

import numpy as np

from ray_epd.app.batch.inputs import BatchError, BatchRequest, Input, digest


class Checklist:
    def __init__(self, source: Input) -> None:
        """Reads all of the input. Raises BatchError if it has no request, or two with one `custom_id`."""
        keys, digests, first_mistake, has_requests = array("Q"), array("Q"), "", False
        for entry in source:
            keys.append(digest(entry.custom_id))
            digests.append(entry.digest)
            has_requests |= not entry.mistake
            first_mistake = first_mistake or (entry.mistake and f"; {entry.place}: {entry.mistake}")
        if not has_requests:
            raise BatchError(f"{source.path} has no requests{first_mistake}")
        order = np.argsort(keys)
        self._keys, self._digests = np.asarray(keys)[order], np.asarray(digests)[order]
        self._has_result = np.zeros(len(keys), bool)
        if len(repeated := self._keys[1:][self._keys[1:] == self._keys[:-1]]):
            twins = (entry for entry in source if digest(entry.custom_id) == repeated[0])
            first, second = next(twins), next(twins)
            raise BatchError(f"{source.path}: {first.place} and {second.place} have the custom_id {first.custom_id!r}")

    def __len__(self) -> int:
        return len(self._keys)

    def digest_of(self, custom_id: str) -> int | None:
        """None if the input has no such request."""
        return None if (place := self._place(custom_id)) is None else int(self._digests[place])

    def tick(self, custom_id: str) -> bool:
        """Notes that it has a result, and returns whether that is its first."""
        place = self._place(custom_id)
        is_first, self._has_result[place] = not self._has_result[place], True
        return is_first

    def lacks(self, entry: BatchRequest) -> bool:
        """Raises BatchError if it was not there when the input was first read."""
        if (place := self._place(entry.custom_id)) is None or self._digests[place] != entry.digest:
            raise BatchError(f"the input has changed since the job began, at {entry.place}")
        return not self._has_result[place]

    def _place(self, custom_id: str) -> int | None:
        key = np.uint64(digest(custom_id))
        place = int(self._keys.searchsorted(key))
        return place if place < len(self._keys) and self._keys[place] == key else None
