"""A stage for Ray Data's `map_batches`, which asks a running application about each row."""

import asyncio
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ray_epd.app.client.chat_messages import ImageSource, is_url
from ray_epd.app.client.client import Client, connect, ends_a_job, many
from ray_epd.app.client.connection import DEFAULT_URL
from ray_epd.app.client.flow import LOW_PRIORITY, Flow

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle


class ChatStage:
    """Keeps a batch's columns, and adds the answer's text and the error; one of the two is null in each row.

    `target` is a URL or a Serve handle, as for `connect`. Give either one `prompt` for all rows or a `prompt_column`.
    `options` are fields of the chat request. If the server stays unreachable or refuses the key, the call raises, so
    that Ray Data does not count the batch's rows as done.
    """

    def __init__(
        self,
        target: "str | DeploymentHandle[Any]" = DEFAULT_URL,
        *,
        prompt: str | None = None,
        prompt_column: str | None = None,
        image_column: str | None = None,
        answer_column: str = "answer",
        error_column: str = "error",
        api_key: str | None = None,
        concurrency: int | None = None,
        **options: Any,
    ) -> None:
        if (prompt is None) == (prompt_column is None):
            raise ValueError("give either `prompt` or `prompt_column`")
        self._client, self._flow = connect(target, api_key=api_key), Flow(concurrency)
        self._prompt, self._options = prompt, {"priority": LOW_PRIORITY, **options}
        self._read, self._added = (prompt_column, image_column), (answer_column, error_column)

    def __call__(self, batch: Any) -> Any:
        """Takes a batch in any Ray Data format.

        Returns an Arrow table, so that the added columns keep their string type even if all their values are null.
        """
        import pyarrow  # imported here, since these two need the `data` extra
        from ray.data.block import BlockAccessor

        if isinstance(batch, Mapping):
            batch = {name: _with_lists(column) for name, column in batch.items()}
        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        if missing := [name for name in self._read if name and name not in table.column_names]:
            raise ValueError(f"there is no column '{missing[0]}', only {', '.join(table.column_names)}")
        if taken := [name for name in self._added if name in table.column_names]:
            raise ValueError(f"there is a column '{taken[0]}' already; set `answer_column` or `error_column`")
        prompts, images = (_values(table, name) for name in self._read)
        answers: list[str | None] = [None] * len(table)
        errors = answers.copy()
        with closing(many(self._client, zip(prompts, images, strict=True), self._ask, self._flow)) as results:
            for index, result in results:
                if isinstance(result, str):
                    answers[index] = result
                elif ends_a_job(result):
                    raise result
                else:
                    errors[index] = str(result) or type(result).__name__
        for name, values in zip(self._added, (answers, errors), strict=True):
            table = table.append_column(name, pyarrow.array(values, pyarrow.string()))
        return table

    async def _ask(self, client: Client, row: tuple[Any, Any]) -> str:
        prompt, images = row[0] if self._prompt is None else self._prompt, row[1]
        if not isinstance(prompt, str | list):
            raise ValueError(f"its '{self._read[0]}' is neither text nor a list of messages")
        if images is None and self._read[1]:
            raise ValueError(f"its '{self._read[1]}' is null")
        prompt = _without_nulls(prompt) if self._prompt is None else prompt
        sources = await asyncio.to_thread(_images, images) if self._read[1] else []
        return (await client.achat(prompt, sources, **self._options)).text


def _with_lists(value: Any) -> Any:
    """Converts object arrays to lists, at any depth.

    Ray Data's NumPy format holds each list as an object array, which it would pickle when converting to Arrow.
    """
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_with_lists(part) for part in value]
    if isinstance(value, Mapping):
        return {name: _with_lists(part) for name, part in value.items()}
    return value


def _values(table: Any, name: str | None) -> list[Any]:
    """Returns a column's values, or all None if `name` is None. Tensors, as from `read_images`, stay NumPy arrays."""
    from ray.data.block import BlockAccessor

    if name is None:
        return [None] * len(table)
    if "tensor" in getattr(table[name].type, "extension_name", ""):
        return list(BlockAccessor.for_block(table).to_numpy(name))
    return list(table[name].to_pylist(maps_as_pydicts="lossy"))


def _without_nulls(value: Any) -> Any:
    """Removes null fields, at any depth.

    Arrow gives all rows of a column the same fields, and fills with null those that a row did not have.
    """
    if isinstance(value, list):
        return [_without_nulls(part) for part in value]
    if isinstance(value, Mapping):
        # A media part that is given only by `uuid` must keep its null data field.
        kept = value.get("type") if value.get("uuid") else None
        return {name: _without_nulls(part) for name, part in value.items() if part is not None or name == kept}
    return value


def _images(value: Any) -> list[ImageSource]:
    if isinstance(value, list):
        return [image for part in value for image in _images(part)]
    if isinstance(value, Mapping):  # as Hugging Face's datasets store an image
        return _images(value.get("bytes") or value.get("path"))
    if isinstance(value, np.ndarray):
        return [Image.fromarray(value)]
    if isinstance(value, bytes):
        return [value]
    if isinstance(value, str):
        return [value if is_url(value) else Path(value).expanduser().read_bytes()]
    raise ValueError(f"an image must be bytes, a path, a URL or pixels, and not {type(value).__name__}")
