"""What `epd profile` saves: a running application's speeds, and its recent traffic as a trace."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any

import msgspec

from ray_epd.app.proxy.observe.proxy_load import ProxyLoad
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.sessions import Session, Sessions
from ray_epd.app.proxy.routing.traffic import typical
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.traffic import HASH_BYTES, TRACE_BLOCK, TRACE_FORMAT
from ray_epd.connectors.step_time import SHARED_TERMS, TERMS

FORMAT = 1


class RoleProfile(msgspec.Struct, frozen=True):
    """A typical worker of one role."""

    speeds: m.Speeds  # its `guessed` lists the kinds of work that no worker has measured yet
    ranks: int  # of a replica
    device_fraction: float
    kv_tokens: int
    batch_tokens: int
    streams: int
    longest: int  # the longest sequence, in tokens
    workers: int = 1  # of a replica
    is_gang: bool = False


class ProxyCosts(msgspec.Struct, frozen=True):
    """The proxy's CPU time for each request, image and output token, in seconds."""

    request: float
    image: float = msgspec.field(name="picture")  # its name in format 1
    token: float


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    model: str
    takes_media: bool
    cpu_cores: int | None  # the cores that the workers share; None if they have accelerators
    roles: dict[Role, RoleProfile]  # those that had a ready worker
    token_bytes: int  # of KV
    proxy: ProxyCosts | None  # None if it has seen too little traffic
    start_seconds: float


async def measure(membership: Membership, load: ProxyLoad) -> Profile | None:
    """Returns the running application's profile, or None if no decode worker answers."""
    members = membership.members
    ready = [worker for role in ROLES for worker in membership.ready(role)]
    replies = await asyncio.gather(*(membership.peers.ask(worker.address, m.GetSpeeds()) for worker in ready))
    found = [(worker, reply) for worker, reply in zip(ready, replies, strict=True) if isinstance(reply, m.Measured)]
    decode = next(((worker, reply) for worker, reply in found if worker.role == "decode"), None)
    if decode is None or members.live is None:
        return None
    config = Config.model_validate_json(members.live.config)
    on_cpu = decode[0].devices == ("cpu",)

    def speeds(role: Role) -> list[m.Speeds]:
        shares = on_cpu or config.role(role).device_fraction < 1
        return [reply.unhindered if shares else reply.speeds for worker, reply in found if worker.role == role]

    of_all = [one for role in ROLES for one in speeds(role)]
    unseen = tuple(part for part in TERMS if all(part in one.guessed for one in of_all))
    roles = {}
    for worker, reply in found:
        missing = [part for part in SHARED_TERMS if all(part in one.guessed for one in speeds(worker.role))]
        own = typical(speeds(worker.role)).taking(missing, typical(of_all))
        if all("link" in one.guessed for one in of_all):  # routing's default is too optimistic to plan with
            own = own.taking(["link"], m.Speeds())
        roles[worker.role] = RoleProfile(
            msgspec.structs.replace(own, guessed=unseen),
            ranks=config.ranks(worker.role),
            device_fraction=config.role(worker.role).device_fraction,
            kv_tokens=worker.kv_tokens,
            batch_tokens=reply.chunk,
            streams=min(worker.limits.streams, 1 << 30),
            longest=min(worker.limits.sequence, 1 << 30),
            workers=config.parallel_size(worker.role, "data"),
            is_gang=bool(worker.gang),
        )
    costs = load.costs()
    return Profile(
        format=FORMAT,
        model=config.model,
        takes_media=any(worker.takes_media for worker in ready),
        cpu_cores=decode[1].cores if on_cpu else None,
        roles=roles,
        token_bytes=round(decode[0].cache.token_bytes) if decode[0].cache else 0,
        proxy=ProxyCosts(*costs) if costs else None,
        start_seconds=round(members.start_seconds, 1),
    )


def as_trace(requests: Sequence[m.Sent]) -> list[dict[str, Any]]:
    """Returns the requests as the rows of a trace file.

    Hashes are replaced by numbers in order of first use, so that nobody can check a guessed prompt against them.
    """
    requests = sorted(requests, key=lambda sent: sent.at)
    blocks, images = defaultdict[object, int](count().__next__), defaultdict[bytes, int](count().__next__)
    return [
        {
            "format": TRACE_FORMAT,
            "timestamp": round(1000 * (sent.at - requests[0].at)),
            "input_length": sent.text,
            "output_length": sent.answer,
            "images": sent.images,
            "image_offsets": sent.image_offsets,
            "image_ids": [images[key] for key in sent.image_keys],
            # If the engine's blocks are larger than the trace's, the prompt's last blocks may have no hash. Each then
            # gets a new id, as if no other request shared it.
            "hash_ids": [
                blocks[sent.hashes[block * HASH_BYTES : (block + 1) * HASH_BYTES] or (number, block)]
                for block in range((sent.text + sum(sent.images)) // TRACE_BLOCK if sent.hashes else 0)
            ],
            **turn,
        }
        for number, (sent, turn) in enumerate(zip(requests, _turns(requests), strict=True))
    ]


def _turns(requests: Sequence[m.Sent]) -> list[dict[str, Any]]:
    """Returns the `session_id` and `delay` of each request, or nothing if its session has no other.

    The sessions are found anew, since each proxy replica has seen only some of their turns.
    """
    sessions, found = Sessions(), list[Session]()
    running: list[tuple[float, int]] = []  # a heap of each one's end and number
    for number, sent in enumerate(requests):
        while running and running[0][0] <= sent.at:
            end, ended = heappop(running)
            sessions.end_turn(found[ended], end)
        hashes = [sent.hashes[start : start + HASH_BYTES].hex() for start in range(0, len(sent.hashes), HASH_BYTES)]
        found.append(sessions.begin_turn(sent.text + sum(sent.images), hashes, TRACE_BLOCK, sent.session, sent.at))
        heappush(running, (sent.at + sent.seconds, number))
    numbers, ended_at = defaultdict[Session, int](count().__next__), dict[Session, float]()
    turns: list[dict[str, Any]] = []
    for sent, session in zip(requests, found, strict=True):
        turns.append({"session_id": str(numbers[session])} if session.turns > 1 else {})
        if sent.at >= ended_at.get(session, inf):  # a request that overlaps the last one keeps its own time
            turns[-1]["delay"] = round(1000 * (sent.at - ended_at[session]))
        ended_at[session] = sent.at + sent.seconds
    return turns
