"""A worker's step-time model. Routing, the worker's queue, its scheduler and the simulator all use it. Pure.

    a step's seconds = step + stream * streams + context * their tokens      the streams' part
                     + token * prompt tokens + pair * pairs of tokens        the prompts' part
                     + embedding * embeddings                                the media's part

`actors/scheduling/step_fit.py` fits the numbers while the worker serves. With pipeline parallelism, a "step" is one
round of as many batches as there are stages, since a stream gets one token in each such round.

A *stream* is a request that is decoding, and a parameter named `gap` is the ITL target in seconds. The rules that order
prompts, size chunks and pace decode steps are here too, so that the scheduler plugin and the simulator share them.
"""

from collections.abc import Callable, Collection, Iterable
from math import ceil, sqrt
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ray_epd.connectors.records import Record

Part = Literal["streams", "prompts", "media", "link"]
TERMS: dict[Part, tuple[str, ...]] = {  # the fields of `Speeds` that model each part of a step's time
    "streams": ("step", "stream", "context"),
    "prompts": ("token", "pair"),
    "media": ("embedding",),
}
# The terms that a worker takes from its peers until it has measured them itself.
SHARED_TERMS: dict[Part, tuple[str, ...]] = {**TERMS, "media": ("embedding", "preprocess"), "link": ("link",)}

MOST_PREPROCESSORS = 8  # of one worker
GAP_SHARE = 0.8  # the share of the ITL target that a step may fill; the rest is for the model's errors
LONGEST_DELAY_S = 0.03  # while decode steps are delayed, the engine looks for new requests at least this often
TOKENS_AFTER_A_DELAY = 4  # the chunk size in the step after a delay; small, as the delay has used up the ITL slack
# A step that takes this many times as long as an empty one is efficient, since its fixed cost hardly counts.
EFFICIENT_STEP = 25
_JITTER = 0.25  # the share by which a step's time may vary
_SMALLEST_CHUNK_TOKENS = 32
_LEAST_ROOM = 0.5  # prompts get at least this share of the streams' time, even if the step then misses the target
_MEASURING_TOKENS = 16384  # the longest prompt with which a starting worker measures its speeds


def preprocessors_for(cores: int) -> int:
    """The most preprocessors for a worker on a node with so many cores. With two, an image can pass a long video."""
    return max(2, min(MOST_PREPROCESSORS, cores // 2))


def measuring_prompts(most_tokens: int) -> list[int]:
    """Returns the lengths of the prompts with which a starting worker measures its speeds.

    Three sizes are needed to fit `pair`. Each runs twice, so that a run that compiles kernels can be left out.
    """
    longest = min(most_tokens, _MEASURING_TOKENS)
    return [tokens for tokens in (longest // 4, longest // 2, longest) * 2 if tokens > _SMALLEST_CHUNK_TOKENS]


def gap_beside_a_neighbour(gap: float) -> float:
    """The ITL target for sizing a chunk while another engine prefills on the device, which can double a step's time."""
    return gap / 2


def is_worth_passing(tokens_left: int, chunk: int) -> bool:
    """Whether a running prompt has so many steps to go that a waiting one should get into the step beside it."""
    return tokens_left >= 3 * chunk


def puts_shortest_first(step: int) -> bool:
    """Every fifth step with several prompts takes them in the order of arrival, so that a long one cannot starve."""
    return step % 5 != 4


def chunk_in_order(prompts: Iterable[tuple[int, int]], chunk_at: Callable[[int], int]) -> int:
    """The tokens of a step that takes these prompts in order. Each is given by its tokens computed and left.

    `chunk_at` says how many tokens fit at a depth. A prompt that the step does not reach does not shorten it. A gang
    needs that, since a rank that fills only a part of a step waits for the others during the rest.
    """
    tokens = depth = 0
    for computed, left in prompts:
        depth = max(depth, computed)
        if tokens + left >= (fitting := chunk_at(depth)):
            return max(tokens, fitting)
        tokens += left
    return chunk_at(depth)


def attention_pairs(tokens: int, end: int) -> int:
    """Returns `Work.pairs` for a chunk that is `tokens` long and ends at position `end` of its prompt."""
    return tokens * (end - tokens // 2)


class Work(NamedTuple):
    """What an engine does in one step."""

    streams: int = 0
    context: int = 0  # tokens in those streams' caches
    tokens: int = 0  # prompt tokens that it computes
    pairs: int = 0  # attention pairs: a prompt token and an earlier token that it attends to
    embeddings: int = 0  # embeddings of media that it encodes

    def times(self, batches: int) -> "Work":
        return Work(*(amount * batches for amount in self))


class Speeds(Record, frozen=True):
    """A worker's coefficients in the step-time model, in seconds per unit. The module's docstring has the formula."""

    token: float = 1e-3
    step: float = 2e-2
    copy: float = 1e-9  # for a byte between its cache and its node's pool
    link: float = 1e-9  # for a byte from another worker or node
    stream: float = 2e-4
    context: float = 0.0
    pair: float = 0.0
    embedding: float = 1e-3
    guessed: tuple[Part, ...] = ()  # the parts that the worker has not measured, since it has had no such work
    preprocess: float = 0.0  # for an embedding's worth of a media file, on all of the worker's preprocessors together

    @property
    def encoding(self) -> float:
        """A busy encoder's seconds for an embedding. Its preprocessors and its device work at the same time."""
        return max(self.embedding, self.preprocess)

    def seconds(self, work: Work) -> float:
        language = self.step_seconds(work.streams, work.context) if work.streams or work.tokens else 0.0
        return language + self.token * work.tokens + self.pair * work.pairs + self.embedding * work.embeddings

    def step_seconds(self, streams: int, context: int) -> float:
        """The seconds that a decode-only step takes."""
        return self.step + self.stream * streams + self.context * context

    def prompt_seconds(self, tokens: int, cached: int = 0) -> float:
        """The seconds that a prompt of `tokens` adds to the steps, if its first `cached` tokens are in the cache."""
        return (tokens - cached) * (self.token + self.pair * (tokens + cached) / 2)

    def room(self, gap: float, streams: int, context: int) -> float:
        """The seconds that each step can spend on prompts, while its streams meet the ITL target `gap`."""
        step = self.step_seconds(streams, context)
        return max(GAP_SHARE * gap - step, _LEAST_ROOM * step)

    def chunk(self, gap: float, streams: int, context: int, depth: int, pixels: Collection[int] = ()) -> int:
        """How many tokens of a prompt fit into a step's `room`, once `depth` of its tokens have been computed.

        `pixels` has the size, in embeddings, of each media item that the engine has yet to encode. A step encodes the
        whole of each item that its chunk touches. So it encodes at most all the items. It also encodes at most one
        embedding for each token of the chunk, plus one item that extends past the chunk's end. We use the bound that
        allows the larger chunk. An item that alone would fill the room is ignored, since no chunk size would help.
        """
        room = self.room(gap, streams, context)
        items = [seconds for size in pixels if (seconds := size * self.embedding) < room]
        beside_all = self._tokens_in(room - sum(items), depth)
        beside_their_own = self._tokens_in(room - max(items, default=0), depth, self.embedding)
        return max(_SMALLEST_CHUNK_TOKENS, beside_all, beside_their_own)

    def _tokens_in(self, seconds: float, depth: int, more_per_token: float = 0.0) -> int:
        """The inverse of `prompt_seconds`. It is the root of a quadratic, as a chunk's tokens attend to each other."""
        seconds, first_token = max(0.0, seconds), self.token + self.pair * depth + more_per_token
        return int(2 * seconds / (first_token + sqrt(first_token**2 + 2 * self.pair * seconds)))

    def embeddings_beside(self, chunk: int, gap: float, streams: int, context: int, depth: int) -> int:
        """How many embeddings can be encoded in the part of a step's `room` that `chunk` tokens leave free."""
        left = self.room(gap, streams, context) - self.prompt_seconds(depth + chunk, depth)
        return max(0, ceil(left / self.embedding))

    def pace(self, gap: float, streams: int, context: int) -> float:
        """The longest time between two steps' starts that still meets the ITL target, allowing for jitter."""
        return GAP_SHARE * gap - _JITTER * self.step_seconds(streams, context)

    def shared_by(self, workers: int) -> "Speeds":
        """The speeds of so many workers together, if they step at the same time and share all work evenly."""
        terms = "stream", "context", "token", "pair", "embedding", "preprocess"
        return replace(self, **{term: getattr(self, term) / workers for term in terms})

    def taking(self, parts: Collection[Part], other: "Speeds") -> "Speeds":
        """Returns these speeds, with the terms of the given parts taken from `other`."""
        return replace(self, **{term: getattr(other, term) for part in parts for term in SHARED_TERMS[part]})
