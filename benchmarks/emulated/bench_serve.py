"""`vllm bench serve` for a list of `Arrival`s in JSON, as its `--dataset-path`. It sends each at its time.

Prompts are words of the tokenizer in `model_folder.py`. As token ids they would hide their prefixes from a router.
"""

import io
import random
from pathlib import Path

import msgspec
from PIL import Image
from vllm.benchmarks import serve
from vllm.benchmarks.datasets import SampleRequest
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.emulated.loads import grid, text
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.connectors.upstream.entries import Patch
from tests.support.media import data_url

_PIXELS = 32  # along each side of one embedding's square


def _image(embeddings, seed):
    """Smooth colours, so it is a smaller JPEG than a photo, and quicker to decode."""
    rows, columns = grid(embeddings)
    colours, file = Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(8 * 8 * 3)), io.BytesIO()
    colours.resize((columns * _PIXELS, rows * _PIXELS), Image.Resampling.BILINEAR).save(file, "JPEG")
    return {"type": "image_url", "image_url": {"url": data_url("image/jpeg", file.getvalue())}}


def _request(number, arrival):
    request = SampleRequest(text(arrival, number), arrival.prompt, arrival.answer, timestamp=arrival.at)
    images = [_image(size, f"{number} {place}") for place, size in enumerate(arrival.images)]
    request.chat_messages = [{"role": "user", "content": [*images, {"type": "text", "text": request.prompt}]}]
    return request


def _samples(args, _tokenizer):
    args.self_timed = True  # the command allows that only for its own traces, which have no images
    arrivals = msgspec.json.decode(Path(args.dataset_path).read_bytes(), type=list[Arrival])
    return [_request(number, arrival) for number, arrival in enumerate(arrivals)]


SAMPLES = Patch(
    target="vllm.benchmarks.serve:get_samples",
    parameters="args tokenizer * multimodal_backends",
    why="None of the command's data sets has both images and a time for each request.",
    until="The command takes a data set from a plugin.",
)
SAMPLES.replace(serve, _samples)
serve.add_cli_args(parser := FlexibleArgumentParser())
serve.main(parser.parse_args())
