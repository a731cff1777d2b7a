"""Reads from a started engine's config what its scheduler can take. The rules are those of vLLM's `Scheduler`."""

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.utils.math_utils import round_up

from ray_epd.connectors.messages.engine_limits import UNLIMITED, EngineLimits
from ray_epd.connectors.upstream import vllm_version


def read(config: VllmConfig) -> EngineLimits:
    """Returns the engine's limits. Blocks while it loads the model's media processor."""
    scheduler = config.scheduler_config
    cuts_prompts = scheduler.enable_chunked_prefill or config.is_mm_encoder_only
    return EngineLimits(
        sequence=config.model_config.max_model_len,  # vLLM has made sure that the KV cache holds one such sequence
        prompt=UNLIMITED if cuts_prompts else _step(config),
        item=_item(config),
        embeddings=_embeddings(config),
        gap=_gap(config, cuts_prompts),
        load=_load(config),
        streams=scheduler.max_num_active_seqs or scheduler.max_num_seqs,
    )


def _step(config: VllmConfig) -> int:
    """The most tokens of one request that a step can take."""
    scheduler, draft = config.scheduler_config, config.speculative_config
    room = scheduler.max_num_batched_tokens - (draft.max_num_new_slots_for_drafting if draft else 0)
    return int(min(room, scheduler.max_num_scheduled_tokens or room))


def _item(config: VllmConfig) -> int:
    """The longest media item, in tokens. It is limited only if an item must fit into one step.

    A draft model reads ahead, so that step also has to hold a few tokens from before the item.
    """
    scheduler, lookahead = config.scheduler_config, int(config.num_prefill_lookahead_tokens)
    if not scheduler.disable_chunked_mm_input or (vllm_version.CUTS_OVERSIZED_ITEMS and not lookahead):
        return UNLIMITED
    # vLLM ignores the threshold for a request that runs alone. It is still a limit, since two requests with longer
    # items would wait for each other.
    threshold = scheduler.long_prefill_token_threshold if scheduler.enable_chunked_prefill else 0
    return min(_step(config), threshold or UNLIMITED) - lookahead


def _embeddings(config: VllmConfig) -> int:
    """The most embeddings that a request may need at once. It holds for loaded ones too, as they may be lost."""
    if not config.model_config.supports_multimodal_inputs:
        return 0 if config.model_config.is_multimodal_model else UNLIMITED  # as with `language_model_only`
    return int(MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False).get_encoder_budget())


def _gap(config: VllmConfig, cuts_prompts: bool) -> int:
    """The distance in tokens below which the scheduler needs the embeddings of two media items at the same time."""
    if vllm_version.HOLDS_ITEMS_FOR_LOOKAHEAD:
        # Because of the lookahead, the first item is freed that many tokens late, and the second is needed that many
        # early.
        return 2 * int(config.num_prefill_lookahead_tokens)
    return UNLIMITED if vllm_version.NEEDS_ALL_EMBEDDINGS_AT_ONCE and not cuts_prompts else 0


def _load(config: VllmConfig) -> int:
    """The longest prompt whose KV can be loaded.

    With speculative decoding, a load starts only if it leaves blocks for a step's draft tokens. One more block is
    vLLM's null block.
    """
    cache = config.cache_config
    if not config.num_speculative_tokens or not cache.kv_cache_size_tokens:
        return UNLIMITED
    drafts = 1 + config.num_speculative_tokens + config.num_lookahead_tokens
    return int(cache.kv_cache_size_tokens - round_up(drafts, cache.block_size) - cache.block_size)
