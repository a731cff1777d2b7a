"""`epd batch`, `epd profile` and `epd simulate` against real engines."""

import json
import os
import subprocess
import sys
from pathlib import Path
from uuid import UUID

import pytest
from PIL import Image

from tests.driving.conftest import KEY
from tests.support.model_shapes import serve_file

pytestmark = pytest.mark.ci


def run(folder, *words):
    command = [Path(sys.executable).parent / "epd", *words]
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"VLLM_API_KEY": KEY}, stdout=subprocess.PIPE, text=True, check=False
    )


def test_a_folder_is_answered_as_by_single_chats_and_its_traffic_can_be_simulated(epd, split, tmp_path):
    (images := tmp_path / "images").mkdir()
    for n in range(6):
        Image.effect_noise((224, 224), 10 + n).convert("RGB").save(images / f"{n}.PNG")
    (images / "broken.jpg").write_text("no image")
    options = "--prompt", "What is this?", "--max-tokens", "12", "--temperature", "0", "--url", split.url
    assert run(tmp_path, "batch", images, "out.jsonl", *options).returncode == 1
    results = {r["custom_id"]: r for r in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    broken = results.pop("broken.jpg")
    assert "JPEG, PNG" in broken["error"]["message"] and len(results) == 6
    assert broken["response"]["body"]["error"]["code"] == broken["response"]["status_code"] == 400
    assert UUID(broken["response"]["request_id"])
    for name, result in results.items():
        body = result["response"]["body"]
        trace = epd.trace(body["id"])
        assert trace["route"]["prefill"] and trace["media_encoded"] == 1
        assert trace["kv_tokens_transferred"] and trace["recomputes"] == 0
        alone = epd.chat("What is this?", images / name, max_tokens=12, temperature=0)
        assert body["choices"][0]["message"]["content"] == alone.text

    assert run(tmp_path, "profile", "--url", split.url, "--trace", "trace.jsonl").returncode == 0
    profile, lines = (
        json.loads((tmp_path / "profile.json").read_text()),
        (tmp_path / "trace.jsonl").read_text().splitlines(),
    )
    assert profile["cpu_cores"] and len(profile["roles"]) == 3 and not profile["roles"]["decode"]["speeds"]["guessed"]
    last, usage = json.loads(lines[-1]), alone.response["usage"]
    assert (last["input_length"] + sum(last["images"]), last["output_length"]) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(lines[-12:]))
    words = serve_file(tmp_path, model=split.model), "--profile", "profile.json", "--trace", "trace.jsonl", "--json"
    assert json.loads(run(tmp_path, "simulate", *words).stdout)["answered"] == 12


def test_the_flags_take_effect_on_each_route(epd, split, tmp_path):
    turns = [{"role": "user", "content": "Tell me about the sea, the sky and the land. " * 8}]
    bodies = {
        "/v1/chat/completions": {"messages": turns},
        "/v1/chat/completions/batch": {"messages": [turns]},
        "/v1/completions": {"prompt": turns[0]["content"], "max_tokens": None},
        "/v1/responses": {"input": turns},
        "/v1/messages": {"messages": turns},
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--max-tokens", "3", "--temperature", "0", "--model", split.model, "--priority", "7", "--url", split.url
    assert run(tmp_path, "batch", "in.jsonl", "out.jsonl", *flags).returncode == 0
    results = [json.loads(text) for text in (tmp_path / "out.jsonl").read_text().splitlines()]
    responses = {result["custom_id"]: result["response"] for result in results}
    usage = {url: response["body"]["usage"] for url, response in responses.items()}
    assert {url: u.get("completion_tokens") or u["output_tokens"] for url, u in usage.items()} == dict.fromkeys(
        bodies, 3
    )
    traces = {url: epd.trace(response["request_id"]) for url, response in responses.items()}
    assert {url: trace["priority"] for url, trace in traces.items()} == dict.fromkeys(bodies, 7)
