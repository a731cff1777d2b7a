"""Reads from a check's trace whether the request took the route that it was pinned to, and how fast its KV moved.

Does no I/O.
"""

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.routing.policy import Pin

POOL = "pool"  # what a report gives as the transport of a cached prefix


def detour(pin: Pin, trace: Trace, *, salted_anew: bool = True) -> str | None:
    """Returns how the request left its pinned route, or None if it did not.

    The answer cannot show this: after a failed transfer the KV is recomputed, and the answer is still right.
    `salted_anew` says that no earlier request had this `cache_salt`, so that nothing may come from a cache.
    """
    if pin.encoder and trace.route.encode != [pin.encoder]:
        return f"{pin.encoder} left no embedding in its pool, so the item was encoded again"
    if trace.recomputes and trace.last_loss:
        return f"KV did not arrive, and was computed again: {trace.last_loss}"
    if trace.recomputes:
        return "an embedding did not get from its pool to the next worker, and was computed again"
    if (trace.route.prefill, trace.route.decode) != (pin.prefill, pin.decode):
        return f"it ran whole on {trace.route.decode}, because {trace.reason}"
    if pin.prefill and not trace.kv_tokens_transferred:
        return f"no KV crossed from {pin.prefill} to {pin.decode}"
    if salted_anew and (trace.cached_tokens or trace.media_reused):
        return "it hit a cache, though its `cache_salt` was new"
    if salted_anew and pin.prefill and trace.kv_tokens_transferred < trace.prompt_tokens - 1:
        return f"only {trace.kv_tokens_transferred} of {trace.prompt_tokens - 1} tokens crossed"
    return None


def moved(trace: Trace, *, across_nodes: bool) -> tuple[str | None, int, float]:
    """Returns the transport, bytes and seconds of the KV transfer. A stock connector reports no bytes or time."""
    stages = {stage.name: stage for stage in trace.stages}
    if load := stages.get("load"):
        # Across nodes, the pool fetches the prefix before the `load` stage begins, so time it from the job's start.
        began = stages["decode"].start_ms if across_nodes else load.start_ms
        return POOL, load.bytes, ((load.end_ms or began) - began) / 1000
    return trace.transport, trace.kv_bytes, trace.kv_copy_seconds
