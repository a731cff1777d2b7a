"""Tells the state what operators give Serve, and gives Serve the entry that `serve_sync` asks for."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol

from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control import serve_sync
from ray_epd.actors.control.spec import Entry, Version
from ray_epd.actors.control.status import ServeStatus
from ray_epd.actors.control.supervisor.saver import Saver
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config, parse

_POLL_S = 1.0


@dataclass(frozen=True)
class ServeReading:
    """What Serve has for the application."""

    deployed_at: float
    entry: Entry | None  # None unless Serve builds the application from a config with our `import_path`
    code_version: str = ""  # Serve's digest of the entry's `args` and `runtime_env`
    is_replacing_fleet: bool = False
    error: str | None = None
    failed: Literal["build", "fleet", "proxies"] | None = None


class ServeLink(Protocol):
    """While Serve's controller does not answer, a call waits."""

    async def read(self) -> ServeReading: ...

    def check(self, entry: Entry) -> None:
        """Raises DeploymentError if Serve would refuse this entry."""

    async def write(self, entry: Entry, instead_of: ServeReading) -> None:
        """Replaces the application's entry, unless it or `deployed_at` has changed since that reading."""


@dataclass(frozen=True)
class Build:
    """What Serve built this replica of the fleet from.

    Only this replica can make a version of an entry with this `code_version`, since it alone runs in its `runtime_env`.
    """

    config: Config
    environment: str  # a digest of the application's `runtime_env`
    runtime_env: Mapping[str, Any]
    code_version: str

    def deployed(self, reading: ServeReading) -> e.Deployed:
        """Raises DeploymentError if the config has a mistake."""
        if reading.entry is None:  # each deploy from Python gets a code version of its own
            return e.Deployed(self.code_version, Version.of(self.config, self.environment, self.runtime_env))
        is_overridden = (args := serve_sync.args_of(reading.entry)) != reading.entry.get("args", {})
        config = parse(args).with_software_of(self.config) if is_overridden else self.config
        version = replace(Version.of(config, self.environment, self.runtime_env), entry=reading.entry)
        return e.Deployed(repr(reading.deployed_at), version, replaces_proxies=not is_overridden)


def report(writer: Writer, reading: ServeReading, build: Build, *, is_starting: bool = False) -> None:
    """Sends the events for a reading. While the replica `is_starting`, a mistake in its config is raised."""
    deploy, entry = (repr(reading.deployed_at), digests.digest(reading.entry)) if reading.entry else ("", "")
    is_ours = reading.code_version == build.code_version if reading.entry else is_starting
    has_its_fleet = reading.entry is None or (is_ours and not reading.is_replacing_fleet)
    seen = ServeStatus(
        deploy=deploy, entry=entry, has_its_fleet=has_its_fleet, error=reading.error, failed=reading.failed
    )
    if is_ours and (deploy or build.code_version) != writer.state.spec.deploy:
        try:
            writer.send(build.deployed(reading))
        except DeploymentError as error:
            if is_starting:
                raise
            seen = replace(seen, error=str(error), failed="build")
    writer.send(e.ServeSeen(seen))


class ServeFollower:
    def __init__(self, writer: Writer, saver: Saver, link: ServeLink, build: Build) -> None:
        self._writer, self._saver, self._link, self._build = writer, saver, link, build
        self._reading = asyncio.Lock()  # so that no reading is reported after a later one

    async def run(self) -> NoReturn:
        """Each round compares Serve's entry with the state again, so a write that was lost is made again."""
        writer = self._writer
        while True:
            reading = await self.refresh()
            if entry := serve_sync.entry_to_write(writer.state):
                await self._saver.saved()  # Serve may answer with a new fleet, which must find the version saved
                await self._link.write(entry, instead_of=reading)
                await self.refresh()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    while serve_sync.entry_to_write(writer.state) in (None, entry):
                        await writer.changed()

    def check(self, entry: Entry) -> None:
        self._link.check(entry)

    async def refresh(self) -> ServeReading:
        async with self._reading:
            report(self._writer, reading := await self._link.read(), self._build)
            return reading
