"""Plans the checks for a fleet, and which of them may run concurrently. Does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import lcm
from typing import Literal

from ray_epd.app.proxy.routing.policy import Pin
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages import Member
from ray_epd.connectors.records import EngineFacts

STEPS = 4  # tokens that each request generates
PAST_PREFIX = 2  # tokens that follow the prefix, in a prompt that is only meant to save or load it
# Lengths of prompts, in tokens.
_SHORT_TOKENS = 24  # so few that one wrong page of one layer changes the logprobs
_LONG_TOKENS = 1024  # enough to time a link
_MAX_TOKENS = 40_000  # no check sends more, whatever `max_model_len` allows
_POOLED_TOKENS = 512  # the prefix that goes through a pool, if there is room

Kind = Literal["whole", "hand-off", "pool", "media"]


@dataclass(frozen=True)
class Check:
    """A request on the route `pin`, whose answer is compared with that of the `reference` worker."""

    kind: Kind
    name: str
    pin: Pin
    reference: str  # the worker that runs the same request whole, which means by itself, with no hand-off
    tokens: int = 0  # the length of a text prompt
    modality: str | None = None

    @property
    def workers(self) -> tuple[str, ...]:
        """All workers that the check uses, in the order in which the data passes them."""
        return self.pin.workers if self.reference in self.pin.workers else (self.reference, *self.pin.workers)


@dataclass(frozen=True)
class Skip:
    name: str
    reason: str
    workers: tuple[str, ...] = ()


@dataclass(frozen=True)
class FleetFacts:
    workers: Sequence[Member]  # those that are ready
    engines: Mapping[str, EngineFacts]  # by worker
    modalities: Sequence[str] = ()

    def ids(self, *roles: str) -> list[str]:
        return [worker.id for role in roles for worker in self.workers if worker.role == role]

    def room(self, *workers: str) -> int:
        """Returns the length in tokens of the longest prompt that a check may send to all these workers."""
        return min(_MAX_TOKENS, *(self.engines[worker].max_model_len - STEPS - 1 for worker in workers))

    def block(self, *workers: str) -> int:
        """The fewest tokens that fill whole pages in every cache group of these workers."""
        specs = {worker.id: worker.cache for worker in self.workers}
        return lcm(*(spec.block if (spec := specs[worker]) else self.engines[worker].block for worker in workers))


def checks(fleet: FleetFacts) -> list[Check | Skip]:
    if not fleet.ids("prefill", "decode"):
        return []
    return [*_whole(fleet), *_hand_offs(fleet), *_pools(fleet), *_media(fleet)]


def rounds(planned: Sequence[Check]) -> list[list[Check]]:
    """Packs the checks into rounds that can run side by side, each check into the first round where it fits.

    No worker is in two checks of a round, so each link is timed alone and no check makes noise for another.
    """
    packed: list[list[Check]] = []
    busy: dict[str, set[int]] = defaultdict(set)
    for check in planned:
        taken = set().union(*(busy[worker] for worker in check.workers))
        turn = next(turn for turn in range(len(packed) + 1) if turn not in taken)
        if turn == len(packed):
            packed.append([])
        packed[turn].append(check)
        for worker in check.workers:
            busy[worker].add(turn)
    return packed


def _whole(fleet: FleetFacts) -> Iterator[Check]:
    """Plans checks that compare each worker's unsplit answer with another worker's.

    A prefill worker is compared with a decode worker, and the other way round. If the fleet has only one of these
    roles, its workers are compared with each other. These checks also measure how much correct answers differ on this
    fleet.
    """
    workers, pairs = fleet.ids("prefill", "decode"), _cover(fleet.ids("prefill"), fleet.ids("decode"))
    both_ways = [*pairs, *((decode, prefill) for prefill, decode in pairs)]
    compared = both_ways if pairs else list(_ring(workers))
    for reference, worker in compared:
        yield Check("whole", "whole request", Pin(worker), reference, min(_SHORT_TOKENS, fleet.room(*workers)))


def _hand_offs(fleet: FleetFacts) -> Iterator[Check | Skip]:
    """Gives every prefill-decode pair a short and a long prompt.

    Page edges, chunks and cached prefixes depend on the workers and not on the link between them, so they are checked
    only on enough pairs to include every worker.
    """
    prefills, decodes = fleet.ids("prefill"), fleet.ids("decode")
    if not (prefills and decodes):
        yield Skip("hand-off", f"there is no {'decode' if prefills else 'prefill'} worker to hand KV over")
        return
    in_depth = set(_cover(prefills, decodes))
    for shift, index in product(range(len(decodes)), range(len(prefills))):  # an order that packs into few rounds
        pair = prefill, decode = prefills[index], decodes[(index + shift) % len(decodes)]
        room, block, chunk = fleet.room(*pair), fleet.block(*pair), fleet.engines[prefill].chunk
        # Prefill hands over all tokens but the last.
        lengths = {"short prompt": min(_SHORT_TOKENS, block, room)}
        if pair in in_depth:
            lengths |= {"full page": block + 1, "page and a token": block + 2}
            lengths["several chunks"] = max(chunk + 2, min(2 * chunk + 2, room))
        sends_several_chunks = pair in in_depth and lengths["several chunks"] <= room
        if not sends_several_chunks:
            lengths["long prompt"] = min(_LONG_TOKENS, room)
        for name, tokens in lengths.items():
            if tokens <= room:
                reference = prefill if tokens > block + 2 else decode  # a long prompt would stall decode's streams
                yield Check("hand-off", name, Pin(decode, prefill), reference, tokens)
            else:
                yield _too_long(name, tokens, room, pair)
        if pair in in_depth:
            yield _cached(fleet, prefill, decode)


def _cached(fleet: FleetFacts, prefill: str, decode: str) -> Check | Skip:
    """Plans a hand-off whose prompt begins with a prefix that an earlier request has left in the caches."""
    name, room, block = "cached prefix", fleet.room(prefill, decode), fleet.block(prefill, decode)
    if not (fleet.engines[prefill].caches_prefixes or fleet.engines[decode].caches_prefixes):
        return Skip(name, "prefix caching is off", (prefill, decode))
    prefix = _prefix(block, room - _SHORT_TOKENS, 0)
    if prefix + _SHORT_TOKENS > room:
        return _too_long(name, prefix + _SHORT_TOKENS, room, (prefill, decode))
    return Check("hand-off", name, Pin(decode, prefill, prefix=prefix), decode, prefix + _SHORT_TOKENS)


def _pools(fleet: FleetFacts) -> Iterator[Check | Skip]:
    """Plans checks in which one worker saves a prefix to its pool, and another worker loads it.

    Workers with the same KV layout form a ring, in which each loads from the one before it. The ring is sorted by node,
    so that a prefix also passes from each node's pool to the next node's.
    """
    name = "prefix from a pool"
    alike: dict[CacheSpec | None, list[Member]] = defaultdict(list)
    for worker in sorted(fleet.workers, key=lambda worker: worker.node or ""):
        if worker.role != "encoder":
            alike[worker.cache if worker.cache and worker.cache.pooled else None].append(worker)
    for spec, workers in alike.items():
        ids, nodes = tuple(worker.id for worker in workers), {worker.id: worker.node for worker in workers}
        if spec is None:
            yield Skip(name, "with this config, they keep no prefixes in pools", ids)
            continue
        if len(ids) == 1:
            yield Skip(name, "no other worker has its kind of pages, and it has what it saves in its own cache", ids)
            continue
        room = fleet.room(*ids)
        prefix = _prefix(spec.block, room - PAST_PREFIX, min(_POOLED_TOKENS, room // 3))
        tokens = prefix + PAST_PREFIX
        if tokens > room:
            yield _too_long(name, tokens, room, ids)
            continue
        for saver, loader in _ring(ids):
            where = name if nodes[saver] == nodes[loader] else "prefix from another node"
            yield Check("pool", where, Pin(loader, prefix=prefix, pool=nodes[saver]), saver, tokens)


def _media(fleet: FleetFacts) -> Iterator[Check | Skip]:
    """Plans two kinds of check for each modality.

    The first uses an encoder but no hand-off, so that a failure points to the encoder. The second goes through all
    stages.
    """
    encoders, prefills, decodes = fleet.ids("encoder"), fleet.ids("prefill"), fleet.ids("decode")
    if encoders and not fleet.modalities:
        yield Skip("media", "the model takes no image, audio or video", tuple(encoders))
    for modality in fleet.modalities:
        for encoder, worker in _cover(encoders, [*decodes, *prefills]):
            yield Check("media", f"{modality} from an encoder", Pin(worker, encoder=encoder), worker, modality=modality)
        for index, (prefill, decode) in enumerate(_cover(prefills, decodes)):
            pin = Pin(decode, prefill, encoders[index % len(encoders)] if encoders else None)
            yield Check("media", f"{modality} and hand-off", pin, decode, modality=modality)
        if not (encoders or (prefills and decodes)):
            yield Skip(modality, "with no encoder and no hand-off, media never leaves its worker")


def _prefix(block: int, room: int, wanted: int) -> int:
    """Returns a prefix length in whole blocks: about `wanted` tokens, within `room`, but at least one block.

    It takes at least two blocks if they fit, since with speculative decoding vLLM does not reuse a prefix's last block.
    """
    return max(1, min(max(2, wanted // block), room // block)) * block


def _too_long(name: str, tokens: int, room: int, workers: tuple[str, ...]) -> Skip:
    limit = "this check sends" if room == _MAX_TOKENS else "`max_model_len` leaves room for"
    return Skip(name, f"it takes a prompt of {tokens:,} tokens, and {limit} at most {room:,}", workers)


def _ring(workers: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pairs each worker with the next, and the last with the first."""
    return zip(workers, (*workers[1:], workers[0]), strict=True)


def _cover(left: Sequence[str], right: Sequence[str]) -> list[tuple[str, str]]:
    """The fewest pairs in which every worker of both sides occurs."""
    count = max(len(left), len(right)) if left and right else 0
    return [(left[index % len(left)], right[index % len(right)]) for index in range(count)]
