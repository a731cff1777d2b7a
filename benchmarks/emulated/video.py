"""A ten-minute video's TTFT on four emulated encoders and on one: `python -m benchmarks.emulated.video`.

With one encoder, a small image is also sent while the video is being encoded. Times are in emulated seconds.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median

from benchmarks import results
from benchmarks.emulated import model_folder, models, stacks
from ray_epd.app import connect
from ray_epd.app.client.client import ask as command
from tests.support.media import as_video, ask, film, image
from tests.support.servers import eventually

SLOWDOWN = 60  # so that two cores preprocess for four encoders as quickly as their own hosts would
SECONDS, FPS, SIZE = 600, 4, (320, 192)
ENCODERS, IMAGES = (4, 1), 5
_serials = count()


def _trace(server, *parts):
    options = {"cache_salt": str(next(_serials))}
    answer = server.openai.chat.completions.create(
        model=server.model, messages=ask(*parts), max_tokens=1, extra_body=options
    )
    trace = server.trace(answer.id)
    assert (trace["media_files"], trace["recomputes"]) == (1, 0), trace
    return trace


def _encodes(trace):
    return [stage for stage in trace["stages"] if stage["name"] == "encode"]


def _seconds(milliseconds):
    return round(milliseconds / 1000 / SLOWDOWN, 4)


def _image_behind(server, video, video_s):
    """Returns how much longer a small image's TTFT is behind the video than alone, at most."""

    def ttft_ms():
        return _trace(server, image(0, (128, 128)))["first_token_ms"]

    alone, behind = min(ttft_ms(), ttft_ms()), []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(_trace, server, video)
        for _ in range(IMAGES):
            time.sleep(video_s / (3 * IMAGES))
            behind.append(ttft_ms())
        assert not running.done()
    return _seconds(max(behind) - alone)


def run():
    video, figures = as_video(film(SECONDS * FPS, SIZE, fps=FPS, gop=40)), {"slowdown": SLOWDOWN, "runs": []}
    with stacks.emulating("H100", SLOWDOWN) as emulation:
        model = model_folder.write_config(models.LARGE_TOWER, emulation.folder)
        args = {"model": model, "encoder": {"replicas": ENCODERS[0]}, "prefill": {"replicas": 0}}
        args |= {"engine": {"max_model_len": 32768, "mm_processor_cache_gb": 0.25}}
        with stacks.ray_epd(emulation, args) as server:
            _trace(server, video)  # so that the preprocessors have started, and the speeds are measured
            for encoders in ENCODERS:
                server.http.post("/epd/scale", json={"encoder": encoders}).raise_for_status()
                eventually(lambda: len(server.workers("encoder")) == encoders, 120)  # noqa: B023
                traces = [_trace(server, video) for _ in range(2)]
                stages = _encodes(traces[0])
                assert len(traces[0]["route"]["encode"]) == encoders
                figures["runs"].append(
                    {
                        "encoders": encoders,
                        "ttft_s": _seconds(median(trace["first_token_ms"] for trace in traces)),
                        "encoding_s": _seconds(max(s["end_ms"] for s in stages) - min(s["start_ms"] for s in stages)),
                        "segments": sum(stage["count"] for stage in stages),
                        "tokens": traces[0]["prompt_tokens"],
                    }
                )
                print(figures["runs"][-1], flush=True)
            video_s = figures["runs"][-1]["ttft_s"] * SLOWDOWN
            figures["image_wait_s"] = {"auto": _image_behind(server, video, video_s)}
            print(figures, flush=True)
            # Routing may have given the image to the other worker. Now it must share the encoder.
            forced = server.application["args"] | {"encoder": {"replicas": 1}, "routing": {"split": "always"}}
            command(connect(server.url), "/epd/apply", "update", {"application": server.application | {"args": forced}})
            eventually(lambda: server.status()["update"]["state"] == "done", 120)
            figures["image_wait_s"]["always"] = _image_behind(server, video, video_s)
    return figures


if __name__ == "__main__":
    print(f"{results.save('video_emulated', found := run())}: {json.dumps(found)}")
