"""Adds each stage's queue time to vLLM's OTLP span.

Without this, the span would have only the queue time in the engine that generated the answer.
"""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ray_epd.app.proxy.observe.trace import Trace


def add_waiting(processor: Any, current_trace: Callable[[], Trace]) -> None:
    """Patches vLLM's output processor, and the function with which its module writes a span. Call once in a process.

    `current_trace` is called as each request is added, in that request's context.
    """
    module: Any = sys.modules[type(processor).__module__]
    add_request, do_tracing, write = processor.add_request, processor.do_tracing, module.instrument_manual
    traces: WeakKeyDictionary[Any, Trace] = WeakKeyDictionary()  # keyed by vLLM's RequestState
    waits: dict[str, float] = {}  # of the request whose span is being written

    def add_with_trace(request: Any, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        traces[processor.request_states[request.request_id]] = current_trace()

    def trace_with_waits(output: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal waits
        waits = traces[state].longest_waits_ms() if state in traces else {}
        do_tracing(output, state, *args, **kwargs)

    def write_with_waits(*args: Any, attributes: dict[str, Any], **kwargs: Any) -> None:
        ours = {f"epd.latency.time_in_queue.{stage}": ms / 1000 for stage, ms in waits.items()}
        write(*args, attributes=attributes | ours, **kwargs)

    processor.add_request, processor.do_tracing = add_with_trace, trace_with_waits
    module.instrument_manual = write_with_waits
