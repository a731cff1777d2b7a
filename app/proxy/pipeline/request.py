"""What the pipeline needs of a request. `app/proxy/vllm_api/request.py` provides it, so nothing here imports vLLM."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import Hashing
from ray_epd.connectors.messages.engine_limits import Item


class Request(Protocol):
    """One sequence to generate. It remembers what it has delivered, so each new attempt asks only for the rest."""

    preamble: int  # tokens of system prompt and tools, if known

    @property
    def media(self) -> Mapping[str, Item]:
        """The media items that may travel as embeddings, by key.

        An item that occurs several times in the prompt has the position of its last occurrence. An image or video may
        have been cut into several items; see `app/proxy/media/cutting/`.
        """

    @property
    def demand(self) -> Demand:
        """What routing needs to know about the request."""

    @property
    def sent(self) -> int:
        """How many tokens the client has."""

    @property
    def replayed(self) -> int:
        """How many of the delivered tokens a new decode job must generate again before it reaches a new token."""

    def hashes(self, hashing: Hashing) -> Sequence[str]:
        """The hashes of the prompt's blocks, as an engine would compute them."""

    def for_encoder(self, key: str, name: str) -> m.Frames:
        """An engine request for that one item, which the engine will know by `name`."""

    def files(self, pixels: Collection[str]) -> tuple[m.FileWork, ...]:
        """What a worker must preprocess if the items with these keys are to have pixels. Other items bring theirs."""

    def file(self, name: str) -> bytes:
        """The bytes of a file that `files` has named."""

    def for_head(self, length: int, pixels: Collection[str]) -> m.Frames:
        """Like `for_prefill`, for the prompt's first tokens only. `length` must not end inside an item."""

    def computed_early(self, tokens: range) -> None:
        """Notes that a partial prefill computed these tokens, so that `usage` does not report them as cached."""

    def for_prefill(self, pixels: Collection[str]) -> m.Frames:
        """An engine request that computes the prompt. Only the items whose keys are in `pixels` carry their data."""

    def for_decode(self, pixels: Collection[str]) -> m.Frames:
        """An engine request for the rest of the answer. From now on, `deliver` expects that request's outputs."""

    def deliver(self, output: m.Output, kv: m.Prefilled | None, worker: m.Member) -> None:
        """Hands the client whatever is new in a decode output. `kv` is prefill's result, if there was a prefill."""
