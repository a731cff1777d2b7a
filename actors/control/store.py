"""Saves the state in Ray's key-value store, which outlives the head node if Ray's fault tolerance is on.

Each save creates the key of the next *revision*, and fails if that key exists. So a fleet takes over by saving once:
the next save of the fleet before it then fails, and that fleet knows that it no longer leads. A fleet that cannot read
the state, or refuses its own config, never saves, and so disturbs nobody.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import msgspec
import pydantic

from ray_epd.actors.control.state import State
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Record

# A new field with a default needs no new format. Any other change to the saved records does, and a migration in
# `decode`. So does a change to what a fleet says to the workers and proxies that an earlier release has started.
FORMAT = 1
MUST_RESTART = "delete the application, for example with `serve shutdown`, and deploy it again"


class SupersededError(Exception):
    """Another fleet has taken over, and this one may change nothing any more."""


class Revisions(Protocol):
    """One application's keys. While Ray does not answer, a call waits."""

    async def numbers(self) -> Collection[int]: ...
    async def get(self, number: int) -> bytes | None: ...
    async def delete(self, number: int) -> None: ...

    async def create(self, number: int, value: bytes) -> bool:
        """Sets the key unless it exists, in one atomic step. Returns whether it did."""


class _Envelope(Record, frozen=True):
    """What is saved. These fields are the same in every format."""

    format: int
    leader: m.Address
    state: msgspec.Raw


class _Revision(NamedTuple):
    number: int = 0
    value: bytes | None = None


class StateStore:
    def __init__(self, revisions: Revisions) -> None:
        self._revisions, self._number = revisions, 0

    async def read(self) -> State | None:
        """Returns the saved state, which the next `write` replaces. Raises DeploymentError if it is unreadable."""
        self._number, value = await self._latest()
        return decode(value) if value else None

    async def write(self, leader: m.Address, state: State) -> None:
        """Raises SupersededError if another fleet has written since our last read or write."""
        number, value = self._number + 1, encode(leader, state)
        # A call that Ray has repeated finds its own value.
        if not await self._revisions.create(number, value) and await self._revisions.get(number) != value:
            raise SupersededError
        self._number = number
        # The key may also have been free because a later fleet has deleted it.
        for older in await self.confirm():
            await self._revisions.delete(older)

    async def confirm(self) -> list[int]:
        """Raises SupersededError if another fleet has taken over. Returns the revisions that are out of date."""
        numbers = await self._revisions.numbers()
        if max(numbers, default=0) > self._number:
            raise SupersededError
        return [number for number in numbers if number < self._number]

    async def leader(self) -> m.Address | None:
        """The address of the fleet that saved last."""
        _, value = await self._latest()
        return msgspec.msgpack.decode(value, type=_Envelope).leader if value else None

    async def _latest(self) -> _Revision:
        while number := max(await self._revisions.numbers(), default=0):
            if value := await self._revisions.get(number):  # if not, a later revision has just replaced it
                return _Revision(number, value)
        return _Revision()


def encode(leader: m.Address, state: State) -> bytes:
    return msgspec.msgpack.encode(
        _Envelope(FORMAT, leader, msgspec.Raw(msgspec.msgpack.encode(state, enc_hook=_plain)))
    )


def decode(value: bytes) -> State:
    envelope = msgspec.msgpack.decode(value, type=_Envelope)
    if envelope.format > FORMAT:
        raise DeploymentError(
            f"a later release of ray-epd runs this application: its state has format {envelope.format}, and this "
            f"release reads up to format {FORMAT}. To go back to this release, {MUST_RESTART}"
        )
    try:
        return msgspec.msgpack.decode(envelope.state, type=State, dec_hook=_config)
    except msgspec.ValidationError as error:
        raise DeploymentError(
            f"this release of ray-epd cannot take over the running application ({error}): {MUST_RESTART}"
        ) from None


def _config(_: type, saved: Any) -> Config:
    try:
        return Config.restored(saved)
    except pydantic.ValidationError as error:  # its text has the values, which may be secret
        keys = ", ".join(".".join(map(str, detail["loc"])) for detail in error.errors())
        raise ValueError(f"it does not know its config's {keys}") from None


def _plain(value: Any) -> Any:
    """A config may hold networks and paths, which are saved as text."""
    return value.saved() if isinstance(value, Config) else str(value)
