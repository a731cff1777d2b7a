"""Adds each stage's queue time to vLLM's OTLP span.

Without this, the span would have only the queue time in the engine that generated the answer.
"""

import sys
from collections.abc import Callable
from typing import Any

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.connectors.upstream.patches import api as patches


def add_waiting(processor: Any, trace_of: Callable[[Any], Trace | None]) -> None:
    """Patches vLLM's output processor, and the function with which its module writes a span. Call once in a process.

    `trace_of` is given the queue of a request's outputs, which `AsyncLLM.add_request` has returned.
    """
    waits: dict[str, float] = {}  # of the request whose span is being written

    def noting_waits(do_tracing: Callable[..., None]) -> Callable[..., None]:
        def trace_with_waits(output: Any, state: Any, iteration_stats: Any) -> None:
            nonlocal waits
            waits = trace.longest_waits_ms() if (trace := trace_of(state.queue)) else {}
            do_tracing(output, state, iteration_stats)

        return trace_with_waits

    def adding_waits(write: Callable[..., None]) -> Callable[..., None]:
        def write_with_waits(*args: Any, attributes: dict[str, Any], **options: Any) -> None:
            ours = {f"epd.latency.time_in_queue.{stage}": ms / 1000 for stage, ms in waits.items()}
            write(*args, attributes=attributes | ours, **options)

        return write_with_waits

    patches.SPAN_OF_REQUEST.wrap(processor, noting_waits)
    patches.SPAN_ATTRIBUTES.wrap(sys.modules[type(processor).__module__], adding_waits)
