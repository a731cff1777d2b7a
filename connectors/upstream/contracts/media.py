"""What `app/proxy/media/` and `actors/media/` assume of how vLLM fetches, decodes, processes and caches media."""

from ray_epd.connectors.upstream.entries import ClassContract, FunctionContract, PrivateName, RecordContract

_OURS = "ray_epd.app.proxy.media"
_RENDERED = "vllm.entrypoints.scale_out.token_in_token_out.protocol"

FETCHING = (
    ClassContract(
        target="vllm.multimodal.media:MediaConnector",
        ours=f"{_OURS}.fetch:_LimitedMediaConnector",
        why="It applies `limits` to each item. A new way to load media might bypass them.",
        overridden={
            "__init__": """
                media_io_kwargs connection * allowed_local_media_path allowed_media_domains decoded_budget>=0.35
                download_budget>=0.35
            """,
            "load_from_url_async": "url media_io * fetch_timeout",
            "_media_cache_path": "url",
        },
        left_alone="""
            fetch_audio fetch_audio_async fetch_audio_embedding fetch_audio_embedding_async fetch_image
            fetch_image_async fetch_image_embedding fetch_image_embedding_async fetch_video fetch_video_async
            fetch_video_embedding fetch_video_embedding_async load_from_url
        """,
    ),
    PrivateName(
        target="vllm.multimodal.media:MediaConnector._media_cache_path",
        why="vLLM caches downloads by their URL alone, and each namespace needs files of its own.",
    ),
    ClassContract(
        target="vllm.connections:HTTPConnection",
        ours=f"{_OURS}.download:Downloads",
        why="It connects only to allowed addresses, and counts bytes as they arrive. A new method might do neither.",
        overridden={
            "__init__": "* reuse_client",
            "get_sync_client": "",
            "get_async_client": "",
            "async_get_bytes": "url * timeout allow_redirects max_bytes request_budget>=0.35 deadline>=0.36",
        },
        left_alone="""
            async_download_file async_get_json async_get_text download_file get_async_response get_bytes get_json
            get_response get_text
        """,
    ),
    PrivateName(
        target="vllm.connections:_async_retry",
        why="vLLM's download logs its URL, which may hold a secret. Ours replaces it, and reuses its retries.",
    ),
    PrivateName(
        target="vllm.connections:_is_retryable",
        why="We restate a download's error without its URL, and it must be retried exactly if the original would be.",
    ),
)

DECODING = (
    ClassContract(
        target="vllm.multimodal.media:ImageMediaIO",
        ours=f"{_OURS}.decode:_CheckedImageIO",
        why="It reserves memory before it decodes. Every way to load an image must lead through `load_bytes`.",
        overridden={"load_bytes": "data"},
        left_alone="encode_base64 get_max_bytes load_base64 load_file merge_kwargs",
    ),
    ClassContract(
        target="vllm.multimodal.media:VideoMediaIO",
        ours=f"{_OURS}.decode:_CheckedVideoIO",
        why="It reserves memory before it decodes. Every way to load a video must lead through `load_bytes`, or "
        "through the decoder of images.",
        overridden={"load_bytes": "data"},
        left_alone="encode_base64 get_max_bytes load_base64 load_file merge_kwargs",
    ),
    ClassContract(
        target="vllm.multimodal.media:AudioMediaIO",
        ours=f"{_OURS}.decode:_CheckedAudioIO",
        why="It reserves memory before it decodes. Every way to load audio must lead through `load_bytes`.",
        overridden={"load_bytes": "data", "load_file": "filepath"},
        left_alone="encode_base64 get_max_bytes load_base64 merge_kwargs",
    ),
    PrivateName(
        target="vllm.multimodal.media:VideoMediaIO.video_loader",
        why="No hook runs between choosing a video's frames and decoding them, so our decoder extends its loader.",
    ),
    ClassContract(
        target="vllm.multimodal.video:VideoLoader",
        ours="ray_epd.actors.media.video:_WatchedLoader",
        why="It corrects a video's length, reserves memory for the chosen frames, and can skip their decoding.",
        overridden={
            "_prepare_source": "source",
            "compute_frames_index_to_sample": "source target **kwargs",
            "read_frames": "cap frame_idx total_frames_num * frame_recovery",
        },
        left_alone="create_hf_metadata load_bytes",
    ),
    PrivateName(
        target="vllm.multimodal.video:VideoLoader._prepare_source",
        why="Nothing else corrects the length of a video whose header is wrong, before its frames are chosen.",
    ),
    RecordContract(
        target="vllm.multimodal.video:VideoSourceMetadata",
        why="We build it for a video whose header is wrong.",
        fields={"measured from the video's packets": "total_frames_num original_fps duration"},
    ),
)

PROCESSING = (
    PrivateName(
        target="vllm.renderers.base:BaseRenderer._mm_executor",
        why="Only that thread may use the processor and its cache.",
    ),
    PrivateName(
        target="vllm.renderers.base:BaseRenderer._process_multimodal",
        why="vLLM runs it on the processor's thread without the request's context variables, so we run it ourselves.",
    ),
    FunctionContract(
        target="vllm.renderers.base:BaseRenderer._process_multimodal",
        why="We stand in for its asynchronous form, and look at its second argument.",
        parameters="prompt mm_data mm_uuids mm_processor_kwargs media_io_kwargs * skip_mm_cache",
    ),
    RecordContract(
        target="vllm.multimodal.processing:ProcessorInputs",
        why="We copy it, to confine a request to its namespace. No field may let a client choose an item's hash.",
        fields={
            "replaced by digests of the items' content": "mm_uuid_items",
            "replaced by the namespace's view of the main cache": "cache",
            "kept, but replaced in the trial runs that measure an image's memory": "mm_data_items",
            "kept": "prompt hf_processor_mm_kwargs media_io_kwargs",
            "set only by the processor itself, after our copy": "mm_hashes_override>=0.35",
        },
    ),
    *(
        ClassContract(
            target="vllm.multimodal.cache:BaseMultiModalProcessorCache",
            ours=ours,
            why="It stands in for the cache, and has only the methods that the processor calls.",
            overridden={
                "is_cached": "mm_hashes",
                "get_cached_item>=0.35": "mm_hash",
                "get_and_update_item": "mm_item mm_hash",
                "touch_sender_cache_item": "mm_hash",
                "release_sender_touches": "",
            },
            left_alone="""
            cache_if_fits clear_cache close get_and_update invalidate is_cached_item make_stats validate_input_item
        """,
        )
        for ours in (
            f"{_OURS}.processing:_CacheView",
            f"{_OURS}.files.outlines:_OutlineCache",
            "ray_epd.actors.media.processor:_Recorder",
        )
    ),
    RecordContract(
        target="vllm.multimodal.inputs:MultiModalFieldElem",
        why="It is one field of a processed item. We copy it for each tile or segment.",
        fields={
            "cut into tiles or segments, filled in on a worker, and hashed for the item's key": "data",
            "kept": "field skip_mm_cache>=0.35",
        },
    ),
)

FILES = (
    PrivateName(
        target="vllm.utils.registry:ExtensionManager.name2class",
        why="A video's decoder does not say which loader vLLM chose for it, and a worker must build the same one.",
    ),
    RecordContract(
        target="vllm.multimodal.processing.processor:ResolvedPromptUpdate",
        why="A blank item's updates stand in for the real item's. A field that depends on the pixels must be compared.",
        fields={"compared with the real item's": "content", "the same for every item": "modality item_idx mode target"},
    ),
)

RENDERED_REQUESTS = (
    RecordContract(
        target=f"{_RENDERED}:MultiModalFeatures",
        why="We check each item as vLLM will assemble it from these fields.",
        fields={
            "checked, cached, and filled in from the cache": "kwargs_data",
            "checked together with the data, whose fields it overrides": "mm_metadata",
            "read": "mm_hashes mm_placeholders",
            "left to vLLM, which loads such items only from a store that the operator names": "kwargs_refs>=0.35",
        },
    ),
    RecordContract(
        target=f"{_RENDERED}:PlaceholderRangeInfo",
        why="An item must have as many embeddings as its placeholder has room for.",
        fields={"read": "offset length is_embed>=0.35"},
    ),
)
