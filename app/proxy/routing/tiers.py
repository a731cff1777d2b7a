"""Says which cache a prompt's KV came from, for traces, the status and the metrics. Pure."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

import msgspec

from ray_epd.connectors import messages as m

Tier = Literal["device", "pool", "remote", "disk", "computed"]
TIERS: tuple[Tier, ...] = get_args(Tier)


class Supplied(msgspec.Struct):
    tokens: int = 0
    bytes: int = 0  # of those tokens' KV; a hybrid model's states are not counted


class TierCounter:
    """Adds up the prefixes that one request has loaded."""

    def __init__(self) -> None:
        self._tokens: Counter[Tier] = Counter()

    def add_load(self, worker: m.Member, loaded: m.PrefixLoaded) -> None:
        """A pool has the start of a prefix and fetches its end, and a device loads that end. So fetches count first."""
        token_bytes = worker.cache.token_bytes if worker.cache else 0

        def tokens_in(nbytes: int) -> int:
            return min(loaded.tokens, int(nbytes / token_bytes)) if token_bytes else loaded.tokens * bool(nbytes)

        disk = tokens_in(loaded.fetched.disk_bytes)
        remote = max(0, tokens_in(loaded.fetched.remote_bytes) - disk)
        self._tokens.update({"disk": disk, "remote": remote, "pool": loaded.tokens - disk - remote})

    def split(self, worker: m.Member, prompt_tokens: int, cached_tokens: int) -> dict[Tier, Supplied]:
        """Divides the prompt among the tiers. What was cached and not loaded was on a device."""
        tokens, left = dict.fromkeys(TIERS, 0), cached_tokens
        for tier in TIERS[3:0:-1]:
            tokens[tier] = min(left, self._tokens[tier])
            left -= tokens[tier]
        tokens["device"], tokens["computed"] = left, max(0, prompt_tokens - cached_tokens)
        token_bytes = worker.cache.token_bytes if worker.cache else 0
        return {tier: Supplied(count, round(count * token_bytes)) for tier, count in tokens.items()}


def total(requests: Iterable[Mapping[Tier, Supplied]]) -> dict[Tier, Supplied]:
    sums = {tier: Supplied() for tier in TIERS}
    for request in requests:
        for tier, supplied in request.items():
            sums[tier].tokens += supplied.tokens
            sums[tier].bytes += supplied.bytes
    return sums
