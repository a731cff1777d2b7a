"""A node's disk: the real `Folder` with real files, whose reads and writes take virtual time and can go wrong."""

import asyncio
import contextvars
import errno

from ray_epd.connectors.pool.disk import folder

DISK_FAULTS = ("full", "read-only", "hang", "damage")


class Disk:
    def __init__(self, cluster, path):
        self.cluster, self.path, self.size = cluster, path, cluster.rng.choice([320 << 10, 1 << 20])
        self.until = dict.fromkeys(DISK_FAULTS, 0.0)
        self._folder = None

    def mount(self, process, memory):
        self.unmount()  # the kernel has released the lock of the connector before, which is dead
        self._folder = SlowFolder(self, process, memory)
        return self._folder

    def unmount(self):
        if self._folder:
            self._folder.close()

    def fault(self, kind):
        rng = self.cluster.rng
        self.until[kind] = self.cluster.world.now + rng.choice([3, 30])
        for file in self.path.glob("*/*.pages") if kind == "damage" else ():
            file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))

    def has(self, kind):
        return self.cluster.world.now < self.until[kind]

    async def pause(self):
        world = self.cluster.world
        await asyncio.sleep(max(0, self.until["hang"] - world.now) + 10 * world.latency())


class SlowFolder(folder.Folder):
    def __init__(self, disk, process, memory):
        super().__init__(disk.path, "epd", memory)
        self._disk, self._process = disk, process

    async def write(self, entries, places):
        """A kill during the pause leaves half a file."""
        disk, seen = self._disk, self._disk.cluster.seen
        if disk.has("full") or disk.has("read-only"):
            seen["refused write"] += 1
            raise OSError(errno.ENOSPC if disk.has("full") else errno.EROFS, "refused")
        half = self._path / folder._with_checksum(f"{next(disk.cluster.serials):024}")
        half.write_bytes(b"half")
        self._process.ended.add_done_callback(
            lambda _: seen.update(["torn write"] * half.exists()), context=contextvars.Context()
        )
        await disk.pause()
        half.unlink()
        return await super().write(entries, places)

    async def read(self, run, places):
        await self._disk.pause()
        return await super().read(run, places)
