"""The record of which contents were running when an engine crashed. The fleet keeps it, and each proxy a copy."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, until_closed

EXPIRY_S = 3600.0
CONTENTS_KEPT = 4096
_CHARGES_KEPT = 8  # for each content
_SAME_PLACE = 2  # tokens; an engine may be a step or two ahead of its outputs


def conviction(charges: Sequence[m.Charge]) -> Sequence[m.Charge]:
    """The crashes that prove a content guilty, if any do. They must be in the order of time.

    One crash proves nothing, since devices fail too. A second does if the content was its only suspect, and had come
    as far as the first time. A third does anywhere, if it was the only suspect in all three.
    """
    for index, last in enumerate(charges):
        earlier = charges[:index]
        same = [c for c in earlier if min(abs(c.sent - last.sent), abs(c.outputs - last.outputs)) <= _SAME_PLACE]
        alone = [c for c in earlier if c.alone]
        if last.alone and (same or len(alone) > 1):
            return [*(same or alone), last]
    return []


class Charges:
    """Charges by fingerprint. They are bounded in number, and they expire."""

    def __init__(self) -> None:
        self._charges: dict[str, tuple[m.Charge, ...]] = {}  # the content that was charged last comes last
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def of(self, fingerprint: str) -> tuple[m.Charge, ...]:
        if (charges := self._charges.get(fingerprint, ())) and charges[-1].at + EXPIRY_S < time.time():
            del self._charges[fingerprint]
            return ()
        return charges

    def copy(self, fingerprints: Iterable[str] | None = None) -> m.Charged:
        """All that is known, or what is known of these contents."""
        known = {key: self.of(key) for key in list(self._charges if fingerprints is None else fingerprints)}
        acquitted = tuple(key for key, charges in known.items() if not charges)
        return m.Charged({key: charges for key, charges in known.items() if charges}, acquitted)

    def update(self, news: m.Charged) -> None:
        """The same news may come twice, and in any order. Nothing but time ends a conviction."""
        for fingerprint in news.acquitted:
            if not conviction(self.of(fingerprint)):
                self._charges.pop(fingerprint, None)
        for fingerprint, charges in news.charges.items():
            if not conviction(known := self.of(fingerprint)):
                self._charges.pop(fingerprint, None)
                by_crash = {charge.worker: charge for charge in (*charges, *known)}
                self._charges[fingerprint] = tuple(sorted(by_crash.values(), key=lambda c: c.at))[-_CHARGES_KEPT:]
        if (excess := len(self._charges) - CONTENTS_KEPT) > 0:  # the oldest suspects go first, and convicts last
            for fingerprint in sorted(self._charges, key=lambda key: bool(conviction(self._charges[key])))[:excess]:
                del self._charges[fingerprint]

    def turn(self, fingerprint: str) -> asyncio.Lock:
        """One copy of a suspect is tried at a time, or each could crash an engine of its own."""
        return self._turns.setdefault(fingerprint, asyncio.Lock())


class FleetCharges(Charges):
    """Passes what one proxy finds on to all of them. After a restart of the fleet, they tell it what they know."""

    def __init__(self) -> None:
        super().__init__()
        self._followers: set[Caller] = set()

    async def handle(self, message: m.Charged | m.FollowCharges | m.Try, caller: Caller) -> None:
        match message:
            case m.Charged():
                self.update(message)
                news = self.copy([*message.charges, *message.acquitted])
                for follower in self._followers:
                    follower.reply(news)
            case m.FollowCharges():
                self._followers.add(caller)
                try:
                    caller.reply(self.copy())
                    await until_closed()
                finally:
                    self._followers.remove(caller)
            case m.Try(fingerprint=fingerprint):
                async with self.turn(fingerprint):
                    caller.reply(m.YourTurn())
                    await until_closed()
