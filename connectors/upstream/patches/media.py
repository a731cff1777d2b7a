"""The patches of how a proxy processes media. `app/proxy/media/` applies them."""

from ray_epd.connectors.upstream.entries import Patch

PROCESS_MEDIA = Patch(
    target="vllm.renderers.base:BaseRenderer._process_multimodal_async",
    parameters=None,
    why="No hook surrounds the processing of a request's media. So we could neither try again after a cache miss, nor "
    "answer a client's mistake with a 400 that gives the cause, nor leave an item's decoding to a worker.",
    until="vLLM has a hook around the processing of media, which runs with the request's context variables.",
)

APPLY_PROCESSOR = Patch(
    target="vllm.multimodal.processing:BaseMultiModalProcessor.apply",
    parameters="inputs timing_ctx",
    why="All clients share one processor cache, in which vLLM trusts a client's `uuid` as the item's hash. "
    "`/render` and `/tokenize` fill a second cache, where no later request would find their items. "
    "And only a cache can give the processor an item's placeholder without its pixels.",
    until="vLLM lets a request choose its processor cache, and stores an item that has a `uuid` by its content.",
)

NAME_CACHE_MISSES = Patch(
    target="vllm.multimodal.processing:BaseMultiModalProcessor._get_cache_missing_items",
    parameters="cache mm_data_items mm_hashes",
    why="The error of a cache miss does not say which hashes were missing, and we need them to copy the items from "
    "another proxy. Nor does anything else say which hash an item has, under which our outline must be found.",
    until="vLLM's error carries the hashes.",
)

CHECK_RENDERED_MEDIA = Patch(
    target="vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens.serve_tokens",
    parameters="request raw_request",
    why="No hook sees the processed media that a client sends. We check each item, and fill in those that come as a "
    "hash alone, since our engines have no cache of them.",
    until="vLLM's API layer looks such items up itself, and checks the shapes and values of every modality.",
)
