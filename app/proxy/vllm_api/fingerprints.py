"""Hashes what a request sends to an engine, so that a repeat of a request that has crashed engines is recognized."""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from vllm.v1.engine import EngineCoreRequest

from ray_epd.actors.engine.encoding import encode

# Sampling options that are not hashed: they differ between a request's sequences, or only the API layer reads them.
_LEFT_OUT = frozenset(
    (
        *("n", "seed", "stop", "include_stop_str_in_output", "output_text_buffer_length", "skip_clone"),
        *("output_kind", "stream_interval", "detokenize", "skip_special_tokens", "spaces_between_special_tokens"),
    )
)


async def fingerprints(request: EngineCoreRequest, features: Sequence[Any], key_namespace: str) -> tuple[str, str]:
    """Returns two hashes: one of the prompt with its sampling options, and one of the prompt alone.

    `features` are the request's media items, with our keys as their identifiers. `key_namespace` is hashed too, so that
    one API key's crashes never block another's requests. `cache_salt` is not hashed, since a client that sends a new
    salt with each retry could then crash engine after engine.
    """
    media = [(f.identifier, f.mm_position.offset) for f in features]
    embedded = "" if request.prompt_embeds is None else await asyncio.to_thread(_of_tensor, request.prompt_embeds)
    lora = request.lora_request and request.lora_request.lora_name
    prompt = _of((key_namespace, request.prompt_token_ids, media, embedded, lora))
    options = [
        value for name, value in msgspec.structs.asdict(request.sampling_params).items() if name not in _LEFT_OUT
    ]
    return _of((prompt, [sorted(value) if isinstance(value, set) else value for value in options])), prompt


def _of(value: Any) -> str:
    return hashlib.sha256(b"".join(encode(value))).hexdigest()[:32]


def _of_tensor(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy().data).hexdigest()
