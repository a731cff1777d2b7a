"""Limits the number of characters that one request may tokenize.

They are counted at the tokenizer and not in the body, since a chat template may take text from any field.
"""

from typing import Any

from ray_epd.app.proxy.admission import long_work
from ray_epd.app.proxy.admission.json_size import measure
from ray_epd.app.proxy.admission.request_budget import current_exchange, too_large
from ray_epd.app.proxy.vllm_api.patches.refusals import refusing

_BYTES_PER_CHARACTER = 384  # a tokenizer's worst-case memory for each character of text
_BODY_BYTES_PER_VALUE = 64  # a rough size of a JSON value, used only to choose the thread that does the work
_MEDIA_PARTS = ("image", "audio", "input_audio", "video")  # prefixes of the `type` of content parts that are media


def count_text(characters: int) -> None:
    """Refuses the request once tokenizing all its text could take more than `limits.memory`.

    Nothing is reserved, since tokenizing is soon over and few requests do it at once.
    """
    exchange = current_exchange.get()
    exchange.characters += characters
    with refusing():
        if exchange.characters * _BYTES_PER_CHARACTER > exchange.limits.memory:
            raise too_large("The memory for tokenizing this much text", "memory", exchange.limits.memory)


async def count_chat(messages: list[Any], template_options: dict[str, Any]) -> None:
    """Counts a chat whose template tokenizes it, so that its rendered text is never seen."""
    values = len(current_exchange.get().body) // _BODY_BYTES_PER_VALUE
    size = await long_work.run(values, lambda: measure([*map(_without_media, messages), template_options]))
    count_text(size.characters)


def _without_media(message: Any) -> Any:
    if not (isinstance(message, dict) and isinstance(parts := message.get("content"), list)):
        return message
    kept = [part for part in parts if not (isinstance(part, dict) and str(part.get("type")).startswith(_MEDIA_PARTS))]
    return message | {"content": kept}
