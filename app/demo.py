"""`epd demo`: one question about a picture, and what each stage did for it."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ray_epd.app import local_run
from ray_epd.app.local_cluster import HOST, LocalCluster, fetch, free_port
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse

QUESTION = "What is in this picture?"
_ARGS = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "engine": {"max_model_len": 2048, "mm_processor_kwargs": {"do_image_splitting": False}},
    "routing": {"split": "always"},
}


def run(image: Path | None, show: Callable[[str], None]) -> None:
    picture = _data_url(_open(image) if image else _draw_house())
    key, port = local_run.api_key(parse(_ARGS)), free_port()
    url = f"http://{HOST}:{port}"
    show(f"Starting {_ARGS['model']} as encoder, prefill and decode")
    with LocalCluster() as cluster:
        local_run.deploy(cluster, local_run.serve_config(_ARGS, port), url, show, key)
        content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": QUESTION}]
        chat = {"messages": [{"role": "user", "content": content}], "max_tokens": 64, "temperature": 0}
        answer = fetch(f"{url}/v1/chat/completions", chat, key=key, timeout=300)
        print(f"\nQ: {QUESTION}\nA: {answer['choices'][0]['message']['content'].strip()}\n")
        print(_table(fetch(f"{url}/epd/requests/{answer['id']}", key=key)), flush=True)


def _table(trace: dict[str, Any]) -> str:
    moved = {
        "encode": "of embeddings",
        "transfer": f"of KV, {trace['kv_tokens_transferred']} tokens by {trace['transport']}",
    }
    lines = [f"{'stage':<10}{'worker':<18}{'time':>9}  moved"]
    for stage in sorted(trace["stages"], key=lambda stage: stage["end_ms"]):
        load = f"{stage['bytes']:,} bytes {moved[stage['name']]}" if stage["bytes"] else "-"
        lines.append(f"{stage['name']:<10}{stage['worker']:<18}{stage['end_ms'] - stage['start_ms']:>6.0f} ms  {load}")
    return "\n".join(lines)


def _open(path: Path) -> Image.Image:
    try:
        return Image.open(path).convert("RGB")
    except OSError as error:
        raise DeploymentError(f"--image: {error}") from None


def _draw_house() -> Image.Image:
    picture = Image.new("RGB", (512, 384), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 290, 512, 384), "forestgreen")
    draw.ellipse((400, 30, 480, 110), "gold")
    draw.rectangle((130, 170, 330, 310), "ivory", "black")
    draw.polygon(((105, 170), (230, 70), (355, 170)), "firebrick", "black")
    draw.rectangle((160, 225, 205, 310), "saddlebrown", "black")
    draw.rectangle((245, 205, 300, 255), "lightblue", "black")
    return picture


def _data_url(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
