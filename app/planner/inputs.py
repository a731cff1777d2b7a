"""Summarises the load and the model as they were read. A report begins with this, so that a reader can check both."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator import loading
from ray_epd.app.planner.sources import SpeedSource
from ray_epd.configs.schema import Config


def load_figures(load: OfferedLoad) -> dict[str, Any]:
    """Returns the load's statistics. The reused shares assume caches that never evict."""
    arrivals, new = load.arrivals, loading.traffic_of(load.arrivals)
    sizes = {
        "prompt_tokens": [arrival.prompt for arrival in arrivals],
        "answer_tokens": [arrival.answer for arrival in arrivals],
        "image_tokens": [size for arrival in arrivals for size in arrival.images],
    }
    images = len(sizes["image_tokens"])
    return {
        "requests": len(arrivals),
        "seconds": None if load.at_once else round(arrivals[-1].at - arrivals[0].at, 2),
        "rate": None if load.at_once else round(load.rate, 3),
        **{
            name: {"mean": round(np.mean(values)), "p99": round(np.percentile(values, 99))} if values else None
            for name, values in sizes.items()
        },
        "images": images,
        "reused_prompt_share": round(1 - new.tokens / sum(sizes["prompt_tokens"]), 3),
        "reused_image_share": round(1 - new.items / images, 3) if images else 0.0,
    }


def described(load: OfferedLoad, source: SpeedSource, config: Config) -> Iterator[str]:
    figures = load_figures(load)

    def size(name: str) -> str:
        return f"{figures[name]['mean']:,} tokens (p99 {figures[name]['p99']:,})"

    pace = (
        f"{load.at_once:,} at a time" if load.at_once else f"in {figures['seconds']:,.6g} s, {load.rate:.3g} a second"
    )
    yield f"Load:  {figures['requests']:,} requests {pace}{f', from {load.origin}' * bool(load.origin)}."
    yield f"       On average a prompt has {size('prompt_tokens')}, and an answer {size('answer_tokens')}."
    reuse = f"       {figures['reused_prompt_share']:.0%} of the prompts' tokens"
    if images := figures["images"]:
        yield f"       The prompts include {images:,} images of {size('image_tokens')}."
        reuse += f" and {figures['reused_image_share']:.0%} of the images"
    yield f"{reuse} can be reused."
    yield from (f"       {note}" for note in load.notes)
    if model := source.model_figures(config, load):
        is_sparse = model.active_parameters < 0.7 * model.parameters
        active = f" ({_billions(model.active_parameters)}B active)" * is_sparse
        yield (
            f"Model: {_billions(model.parameters)}B parameters{active}, {_billions(model.weight_bytes)} GB of weights, "
            f"and {model.kv_bytes_per_token:,} bytes of KV for a token."
        )
        yield f"       Its shapes are from {model.shapes_from}."
    yield ""


def _billions(count: float) -> str:
    return f"{float(f'{count / 1e9:.4g}'):,g}"
