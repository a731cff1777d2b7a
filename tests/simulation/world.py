"""An event loop with a virtual clock, processes that can freeze or die, and a network that misbehaves."""

import asyncio
import contextvars
import struct
from types import SimpleNamespace

import msgspec

current = contextvars.ContextVar("process", default=None)
_REPEATABLE = (1, 3, 4, 5)  # the wire's CLOSE, RETURN, RAISE and BEAT


class Process:
    def __init__(self, world, name, node):
        self.world, self.name, self.node = world, name, node
        self.dead, self.frozen_until, self.ends, self.backlog = False, 0.0, [], []
        self.context = contextvars.Context()
        self.context.run(current.set, self)

    def start(self, coroutine):
        task = self.world.create_task(coroutine, context=self.context.copy())
        self.world.started.append(task)
        return task

    def kill(self, silently=False):
        """Silently, as when a node loses power: peers on other nodes get no reset."""
        self.dead = True
        for end in self.ends:
            if not (silently and end.peer.process.node != self.node):
                end.abort()


class End:
    """One end of a connection. Calls overtake each other and last words repeat, which is worse than TCP."""

    def __init__(self, world, process, protocol):
        self.world, self.process, self.protocol = world, process, protocol
        self.closing = self.lost = False
        self.greeted_at, self.arrivals = None, {}
        process.ends.append(self)

    def is_closing(self):
        return self.closing

    def write(self, data):
        world = self.world
        if self.greeted_at is None:
            self.greeted_at = world.time() + world.latency()
            return self._send(self.greeted_at, data)
        while data:
            size = 8 + struct.unpack_from("<Q", data)[0]
            frame, data = data[:size], data[size:]
            op, call, _ = msgspec.msgpack.decode(frame[8:], type=tuple[int, int, msgspec.Raw])
            stream = (op <= 1, call)
            at = self.arrivals[stream] = (
                max(world.time() + world.latency(), self.arrivals.get(stream, self.greeted_at)) + 1e-6
            )
            self._send(at, frame)
            if op in _REPEATABLE and world.rng.random() < 0.1:
                self._send(at + world.latency() + 1e-6, frame)
        return None

    def _send(self, at, data):
        self.world.call_at(at, self.peer._receive, data, context=self.peer.process.context)

    def _receive(self, data):
        if not self.closing:
            self.protocol.data_received(data)

    def abort(self):
        """What is still on its way is lost."""
        if not self.closing:
            self.closing = True
            self.world.call_soon(self._lose, context=self.process.context)
            self.world.call_later(self.world.latency(), self.peer._lose, context=self.peer.process.context)

    def _lose(self):
        if not self.lost:
            self.closing = self.lost = True
            self.protocol.connection_lost(None)


class World(asyncio.BaseEventLoop):
    def __init__(self, rng):
        super().__init__()
        self.rng, self.now = rng, 0.0
        self.started, self.servers, self.errors, self.unfinished = [], [], [], []
        self._selector = SimpleNamespace(select=self._pass_time)
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self.now

    def latency(self):
        return self.rng.random() * (1.5 if self.rng.random() < 0.02 else 0.02)

    def _pass_time(self, timeout):
        assert timeout is not None, "everything waits, and nothing will ever happen"
        self.now += timeout
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def call_soon(self, callback, *args, context=None):
        return super().call_soon(self._in_process, callback, args, context or contextvars.copy_context())

    def call_at(self, when, callback, *args, context=None):
        return super().call_at(when, self._in_process, callback, args, context or contextvars.copy_context())

    def _in_process(self, callback, args, context):
        process = context.get(current)
        if process and process.dead:
            process.world.unfinished.append((callback, args, context))
        elif process and (process.frozen_until > self.now or process.backlog):
            process.backlog.append((callback, args, context))
        else:
            context.run(callback, *args)

    def freeze(self, process, seconds):
        def thaw():
            backlog, process.backlog = process.backlog, []
            for item in backlog:
                self._in_process(*item)

        process.frozen_until = max(process.frozen_until, self.now + seconds)
        self.call_at(process.frozen_until + 1e-6, thaw, context=contextvars.Context())

    async def create_server(self, factory, host, port):
        self.servers.append((current.get(), factory))
        name = (host, len(self.servers))
        return SimpleNamespace(sockets=[SimpleNamespace(getsockname=lambda: name)])

    async def create_connection(self, factory, host, port):
        await asyncio.sleep(self.latency())
        process, accept = self.servers[port - 1]
        if process.dead:
            raise ConnectionRefusedError
        ours, theirs = End(self, current.get(), factory()), End(self, process, accept())
        ours.peer, theirs.peer, theirs.greeted_at = theirs, ours, self.now
        process.context.copy().run(theirs.protocol.connection_made, theirs)
        ours.protocol.connection_made(ours)
        return ours, ours.protocol

    def end(self, processes):
        """Lets every task unwind, those of dead processes too, so that nothing is left to the garbage collector."""
        for process in processes:
            self.unfinished += process.backlog
            process.dead, process.frozen_until, process.backlog = False, 0.0, []
            for end in process.ends:
                end.abort()
        for item in self.unfinished:
            self.call_soon(self._in_process, *item)
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.close()
