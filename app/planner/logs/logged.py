"""One request as a log gives it, whatever the log's format."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ray_epd.app.planner.simulator.workload import BLOCK


@dataclass(slots=True)
class Logged:
    at: float | None  # seconds
    text: int  # tokens
    answer: int | None
    images: Sequence[int] = ()  # the tokens of each
    image_offsets: Sequence[int] = ()
    image_ids: Sequence[Hashable] = ()
    blocks: Sequence[Hashable] = ()  # an id for the content of each block of the prompt, in order
    block_size: int = BLOCK  # tokens
    session: object = None
    delay: float | None = None  # seconds after the end of its session's last answer
    lacks_history: bool = False  # `text` counts only this turn, so the session's earlier turns must be added to it
    guessed_images: bool = False  # the log does not give the images' sizes
