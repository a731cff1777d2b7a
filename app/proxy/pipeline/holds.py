"""The resources that one attempt holds, grouped by when they are released."""

from contextlib import ExitStack
from typing import Self


class Holds:
    """Four exit stacks, each closed at a moment of its own. Leaving the `with` block closes those that are still open.

        route -- encode -- prefill --+-- KV moves --+-- first tokens --+-- the rest of the answer --+
        until_computed --------------+              |                  |                            |
        until_loaded -------------------------------+                  |                            |
        until_output --------------------------------------------------+                            |
        until_end ----------------------------------------------------------------------------------+

    until_computed  the prompt's tokens, booked as load on the worker that computes them
    until_loaded    the prefill job, which holds the KV pages, and the room that is booked for them on decode
    until_output    a lock, if the attempt must run alone: it is suspected of crashing engines, or is a last try
    until_end       the decode job and its booking, and the leases on embeddings, which a preempted job needs again

    Without a prefill worker, the first two close at decode's first output.
    """

    def __init__(self) -> None:
        self.until_end = ExitStack()
        self.until_output = self.until_end.enter_context(ExitStack())
        self.until_loaded = self.until_end.enter_context(ExitStack())
        self.until_computed = self.until_end.enter_context(ExitStack())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.until_end.close()
