"""Which requests an engine's scheduler can never run. vLLM does not refuse them: it keeps them waiting for ever."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ray_epd.connectors.records import Record

UNLIMITED = 1 << 62


class Item(NamedTuple):
    """One occurrence of a media item in a prompt."""

    key: str
    start: int  # its tokens are prompt[start:stop]
    stop: int
    embeddings: int  # fewer than its tokens if some of those are text, such as a video's timestamps
    tile_of: str = ""  # the key of an image, if this is one of its tiles; or of a video, if one of its segments
    is_segment: bool = False

    @classmethod
    def of(cls, feature: Any, tile_of: str = "") -> Self:
        """`feature` is vLLM's MultiModalFeatureSpec."""
        place, is_segment = feature.mm_position, bool(tile_of) and feature.modality == "video"
        start, stop = place.offset, place.offset + place.length
        return cls(feature.identifier, start, stop, int(place.get_num_embeds()), tile_of, is_segment)

    @property
    def whole(self) -> str:
        """The key of the item as the client sent it."""
        return self.tile_of or self.key


class EngineLimits(Record, frozen=True):
    """The most that one engine can take, in tokens. `actors/engine/scheduler_limits.py` reads them from vLLM."""

    sequence: int = UNLIMITED  # a prompt and its answer
    prompt: int = UNLIMITED  # limited if a prompt cannot be cut into chunks
    item: int = UNLIMITED  # limited if a media item cannot be cut into chunks
    embeddings: int = UNLIMITED  # vLLM's encoder budget: how many the engine can hold at one time
    gap: int = 0  # two items with fewer tokens than this between them must be held at the same time
    load: int = UNLIMITED  # the longest prompt whose KV the engine can load from a pool or from prefill
    streams: int = UNLIMITED  # requests at one time; further ones wait

    def obstacle(self, prompt: int, sequence: int, items: Sequence[Item]) -> str | None:
        """Returns why the engine could never compute this request, or None if it can.

        `prompt` is the length of the prompt, and `sequence` that of prompt plus answer. `items` are in prompt order.
        """
        if (sequence := max(sequence, prompt + 1)) > self.sequence:
            return f"the prompt and its answer need {sequence} tokens, and `max_model_len` is {self.sequence}"
        if prompt > self.prompt:
            return (
                f"the prompt has {prompt} tokens, and without `enable_chunked_prefill` it must fit "
                f"in one step of {self.prompt} (`max_num_batched_tokens`)"
            )
        if (longest := max((item.stop - item.start for item in items), default=0)) > self.item:
            return (
                f"a media item has {longest} tokens, and with `disable_chunked_mm_input` it must fit "
                f"in one step of {self.item} (`max_num_batched_tokens`, `long_prefill_token_threshold`)"
            )
        if (needed := self.most_at_hand(items)) > self.embeddings:
            return (
                f"the media needs {needed} embeddings at one time, and the encoder budget "
                f"is {self.embeddings} (`max_num_batched_tokens`)"
            )
        return None

    def most_at_hand(self, items: Sequence[Item]) -> int:
        """The most embeddings that the engine must hold at one time. An item that is repeated counts once."""
        at_hand: dict[str, Item] = {}
        most = 0
        for item in items:
            at_hand = {key: earlier for key, earlier in at_hand.items() if earlier.stop + self.gap > item.start}
            at_hand[item.key] = item
            most = max(most, sum(held.embeddings for held in at_hand.values()))
        return most
