"""`epd demo`: one question about an image, and what each stage did for it."""

from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ray_epd.app.client.launch import launch
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.plain_text import table

QUESTION = "What is in this image?"
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ENGINE = {"max_model_len": 2048, "mm_processor_kwargs": {"do_image_splitting": False}}


def run(path: Path | None) -> None:
    image = _open(path) if path else _draw_house()
    with launch(_MODEL, engine=_ENGINE, routing={"split": "always"}) as epd:
        answer = epd.chat(QUESTION, image, max_tokens=64, temperature=0)
        print(f"\nQ: {QUESTION}\nA: {answer.text.strip()}\n\n{_stages(epd.trace(answer))}", flush=True)


def _stages(trace: dict[str, Any]) -> str:
    """Formats a trace as one row for each stage, in the order in which the stages ended."""
    moved = {
        "encode": "of embeddings",
        "transfer": f"of KV, {trace['kv_tokens_transferred']} tokens by {trace['transport']}",
    }
    rows = [("stage", "worker", "time", "moved")]
    for stage in sorted(trace["stages"], key=lambda stage: stage["end_ms"]):
        load = f"{stage['bytes']:,} bytes {moved[stage['name']]}" if stage["bytes"] else "-"
        rows.append((stage["name"], stage["worker"], f"{stage['end_ms'] - stage['start_ms']:.0f} ms", load))
    return table(rows)


def _open(path: Path) -> Image.Image:
    try:
        return Image.open(path).convert("RGB")
    except OSError as error:
        raise DeploymentError(f"--image: {error}") from None


def _draw_house() -> Image.Image:
    image = Image.new("RGB", (512, 384), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 290, 512, 384), "forestgreen")
    draw.ellipse((400, 30, 480, 110), "gold")
    draw.rectangle((130, 170, 330, 310), "ivory", "black")
    draw.polygon(((105, 170), (230, 70), (355, 170)), "firebrick", "black")
    draw.rectangle((160, 225, 205, 310), "saddlebrown", "black")
    draw.rectangle((245, 205, 300, 255), "lightblue", "black")
    return image
