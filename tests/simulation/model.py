"""A pretend model and its requests. A token depends on all KV before it, and KV on its prefix, media and weights."""

import json
from hashlib import sha256
from zlib import crc32

import numpy as np

from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors.layout.prefix_keys import BRIEF_DIGITS
from ray_epd.connectors.messages.engine_limits import Item

BLOCK, HEADS, EMBEDDING_BYTES = 4, 2, 200


def embedding(key, weights=0):
    """`weights` is any value with a stable `repr`, here and below."""
    return (sha256(repr((key, weights)).encode()).digest() * EMBEDDING_BYTES)[:EMBEDDING_BYTES]


def kv_of(tokens, embeddings, weights=0):
    """One byte for each head and token."""
    state = crc32(b"".join(embeddings), crc32(repr(weights).encode()))
    states = [state := crc32(bytes([token]), state) for token in tokens]
    return np.array(states, "<u4").view(np.uint8).reshape(-1, 4).T[:HEADS]


def next_token(kv, weights=0):
    return crc32(np.ascontiguousarray(kv), crc32(repr(weights).encode())) % 256


def answer(prompt, media, weights):
    """The right tokens, where `weights` has those of the worker that gives each one."""
    tokens = list(prompt)
    for its in weights:
        tokens.append(next_token(kv_of(tokens, [embedding(key, its) for key in media], its), its))
    return tokens[len(prompt) :]


def block_hashes(tokens, media):
    """Like vLLM's, they cover the whole prefix and the keys of its media, but not the weights."""
    ends = range(BLOCK, len(tokens) + 1, BLOCK)
    return [sha256(repr((tokens[:end], list(media))).encode()).hexdigest() for end in ends]


class Request:
    preamble, replayed = 0, 0

    def __init__(self, prompt, media, length, poison=False):
        self.prompt, self.length, self.poison = prompt, length, poison
        self.tokens, self.workers = [], []  # each token that the client has, and the id of the worker that gave it
        self.handoffs = set()  # prefill's address, and the id of the worker that was given its KV
        self.media = {key: Item(key, 0, 1, 1) for key in media}

    sent = property(lambda self: len(self.tokens))

    @property
    def demand(self):
        def briefs(hashing):
            return [digest[-BRIEF_DIGITS:] for digest in self.hashes(hashing)]

        return Demand(len(self.prompt) + self.sent, dict.fromkeys(self.media, EMBEDDING_BYTES), hashes=briefs)

    def hashes(self, hashing):
        return block_hashes(self.prompt + self.tokens, self.media)

    def _frames(self, tokens, items, length):
        return [bytearray(json.dumps([tokens, items, length, self.poison]).encode())]

    def _items(self, pixels):
        return [[key, key if key in pixels else None] for key in self.media]

    def files(self, pixels):
        return ()

    def for_encoder(self, key, name):
        return self._frames([], [[name, key]], 0)

    def for_prefill(self, pixels):
        return self._frames((self.prompt + self.tokens)[:-1], self._items(pixels), 0)

    def for_decode(self, pixels):
        return self._frames(self.prompt + self.tokens, self._items(pixels), self.length - self.sent)

    def deliver(self, output, kv, worker):
        if kv:
            self.handoffs.add((kv.worker, worker.id))
        self.tokens += output.frames[0]
        self.workers += [worker.id] * len(output.frames[0])
