"""An event loop with a virtual clock, processes that can freeze or die, and a network that misbehaves."""

import asyncio
import contextvars
import heapq
import itertools
import struct
from types import SimpleNamespace

import msgspec

current = contextvars.ContextVar("process", default=None)
_ENVELOPE = msgspec.msgpack.Decoder(tuple[int, int, msgspec.Raw])
_REPEATABLE = (1, 3, 4, 5)  # the wire's CLOSE, RETURN, RAISE and BEAT


class Process:
    def __init__(self, world, name, node):
        self.world, self.name, self.node = world, name, node
        self.dead, self.frozen_until, self.ends, self.backlog = False, 0.0, [], []
        self.ended = world.create_future()
        self.context = contextvars.Context()
        self.context.run(current.set, self)

    def start(self, coroutine):
        task = self.world.create_task(coroutine, context=self.context.copy())
        self.world.started.append(task)
        return task

    def kill(self, silently=False):
        """Silently, as when a node loses power: peers on other nodes get no reset."""
        self.dead = True
        if not self.ended.done():
            self.ended.set_result(None)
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
            op, call, _ = _ENVELOPE.decode(frame[8:])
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


class Callback:
    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args = function, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = None


class World(asyncio.BaseEventLoop):
    """It keeps its own queues, since asyncio's handles would take a third of a schedule's time."""

    def __init__(self, rng):
        super().__init__()
        self.rng, self.now = rng, 0.0
        self.started, self.servers, self.errors, self.unfinished = [], [], [], []
        self._timers, self._order = [], itertools.count()
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self.now

    def latency(self):
        return self.rng.random() * (1.5 if self.rng.random() < 0.02 else 0.02)

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := Callback(callback, args, context))
        return handle

    def call_at(self, when, callback, *args, context=None):
        heapq.heappush(self._timers, (when, next(self._order), handle := Callback(callback, args, context)))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def _run_once(self):
        ready, timers = self._ready, self._timers
        while not self._stopping:
            if ready:
                handle = ready.popleft()
            else:
                assert timers, "everything waits, and nothing will ever happen"
                when, _, handle = heapq.heappop(timers)
                if handle.function and when > self.now:
                    self.now = when
            if handle.function is None:
                continue
            process = handle.context.get(current)
            if process and process.dead:
                self.unfinished.append(handle)
            elif process and (process.frozen_until > self.now or process.backlog):
                process.backlog.append(handle)
            else:
                try:
                    handle.context.run(handle.function, *handle.args)
                except Exception as error:
                    self.errors.append(error)

    def freeze(self, process, seconds):
        def thaw():
            if process.frozen_until < self.now:
                self._ready.extend(process.backlog)
                process.backlog = []

        process.frozen_until = max(process.frozen_until, self.now + seconds)
        self.call_at(process.frozen_until + 1e-6, thaw, context=contextvars.Context())

    def run_in_executor(self, executor, function, *args):
        """There are no threads: the function runs on the loop, a little later."""

        async def run():
            await asyncio.sleep(self.latency())
            return function(*args)

        return self.create_task(run())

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
        self._ready.extend(self.unfinished)
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.close()
