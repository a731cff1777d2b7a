"""What differs between the releases of vLLM that we support: 0.32, 0.35 and 0.36.

Other modules ask here instead of probing vLLM. tests/contracts checks the answers against each release.
"""

from typing import Any

from ray_epd.connectors.upstream.entries import within

_FROM_0_35, _FROM_0_36 = within(">=0.35"), within(">=0.36")

# The API layer

# The parser of `vllm serve` is in `vllm.entrypoints.common`, not in `vllm.entrypoints.launchers`.
CLI_ARGS_IN_COMMON = _FROM_0_35
# An encoded EngineCoreRequest has its prompt as an int32 array, not as a list.
PACKS_PROMPTS = _FROM_0_35
# A step's sampled logprobs are in `EngineCoreOutputs.packed_logprobs`, not in each output's `new_logprobs`.
PACKS_LOGPROBS = _FROM_0_36
# A rendered request may name an item by reference (`kwargs_refs`), which vLLM loads and checks itself.
RENDERS_REFERENCES = _FROM_0_35
# A rendered request's placeholder says which of its tokens stand for the item (`is_embed`).
RENDERS_EMBED_MASKS = _FROM_0_35
# The renderer has a `fingerprint` of its files and settings, which it works out when it is first asked.
HAS_RENDER_FINGERPRINT = _FROM_0_36


def charge_decoded(image_decoder: Any, nbytes: int) -> None:
    """Counts an image against vLLM's own limit on a request's decoded media, which it has from 0.35."""
    if _FROM_0_35 and image_decoder.decoded_budget is not None:
        image_decoder.decoded_budget.charge(nbytes)


# The scheduler

# Despite `disable_chunked_mm_input`, the scheduler splits a media item that fits in no step, unless a draft model reads
# ahead.
CUTS_OVERSIZED_ITEMS = not _FROM_0_35
# Without chunked prefill, all embeddings of a prompt must fit in the encoder budget together.
NEEDS_ALL_EMBEDDINGS_AT_ONCE = _FROM_0_35
# With a draft model, the scheduler takes each media item earlier and frees it later, by the draft's lookahead.
HOLDS_ITEMS_FOR_LOOKAHEAD = not _FROM_0_35
# The scheduler sends the ranks an item's pixels again when a preempted request needs them.
RESENDS_PIXELS = _FROM_0_35
# A step lists requests that resume after a preemption among its cached requests (`resumed_req_ids`).
LISTS_RESUMED_REQUESTS = not _FROM_0_35


def smallest_prefill_chunk(scheduler: Any) -> int:
    """The fewest tokens with which every prompt can advance.

    From 0.36, some models' chunks must end at a multiple of an alignment, and may not leave a single token.
    """
    alignment = int(scheduler.prefill_chunk_alignment) if _FROM_0_36 else 1
    return alignment + 1 if alignment > 1 else 1


# The engine's config


def adds_own_connectors(engine_args: Any) -> bool:
    """Whether these EngineArgs ask vLLM to add HiSparse's KV connectors to ours, as it can from 0.36."""
    hisparse = engine_args.attention_config.hisparse_config
    return _FROM_0_36 and hisparse is not None and hisparse.auto_total_host_mem_gib is not None


def stores_aux_objects(engine_args: Any) -> bool:
    """Whether these EngineArgs ask for auxiliary outputs in an object store, as they can from 0.36."""
    return _FROM_0_36 and engine_args.aux_output_config.object_key_prefix is not None


# The KV cache

# The offloading scheduler cancels the pending save of a block that another connector is about to load into.
OFFLOADING_SEES_OTHER_LOADS = _FROM_0_35
# A cache group has each layer's spec and names its manager. In 0.32, the class of a spec gives the kind of attention.
GROUPS_NAME_THEIR_MANAGER = _FROM_0_35
# A `MultiComponentSpec` names the components of its page, and says how tensor parallelism splits each. Recurrent layers
# and NVFP4 attention have one.
NAMES_PAGE_COMPONENTS = _FROM_0_36

# The model runner

HAS_V1_RUNNER = not _FROM_0_35


def uses_v2_runner(config: Any) -> bool:
    """Takes a VllmConfig. Only a worker gets the true answer, since it depends on the platform."""
    return not HAS_V1_RUNNER or bool(config.use_v2_model_runner)


def uses_standalone_cpu_runner(platform: Any) -> bool:
    """Whether the model runs on 0.35's runner without Triton, as it does on CPUs other than x86."""
    return _FROM_0_35 and bool(platform.uses_standalone_cpu_model_runner())


def hash_lookahead_tokens(config: Any) -> int:
    """How many tokens beyond its end a block's hash covers, under this VllmConfig. Always 0 in 0.32."""
    return int(config.num_hash_lookahead_tokens) if _FROM_0_35 else 0


def state_alignment(mamba_spec: Any) -> int:
    """Each state in a page starts at a multiple of this many bytes. Only 0.35 ever pads between states."""
    if _FROM_0_36:
        return int(mamba_spec.component_alignment)
    return int(mamba_spec.state_alignment) if _FROM_0_35 else 1


def blames_request(failed_output: Any) -> bool:
    """Whether an EngineCoreOutput says that the request itself was at fault, as with a bad grammar. 0.32 never does."""
    return _FROM_0_35 and failed_output.error is not None
