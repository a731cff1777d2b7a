"""What must hold whichever proxy replica answers."""

import httpx
import openai
import psutil
import pytest

from tests.driving.conftest import KEY
from tests.support.faults import replicas
from tests.support.media import ask, image

pytestmark = pytest.mark.ci


def test_the_key_of_the_applications_environment_guards_every_replica(split):
    for path in ["/v1/chat/completions", "/epd/scale"] * 8:
        assert httpx.post(split.url + path, json={}, trust_env=False).status_code == 401


def test_every_actor_has_the_applications_environment(split, cluster):
    status = split.status()
    serve = replicas(cluster, "Fleet") + replicas(cluster, "EPDProxy")
    for pid in serve + [actor["pid"] for actor in status["workers"] + status["connectors"]]:
        assert psutil.Process(pid).environ()["VLLM_API_KEY"] == KEY


def test_a_uuid_stands_for_its_image_on_every_replica(split):
    def chat(item):
        options = {"model": split.model, "max_tokens": 2, "temperature": 0}
        return split.openai.chat.completions.create(messages=ask(item, "What is it?"), **options)

    def bare(uuid):
        return {"type": "image_url", "image_url": None, "uuid": uuid}

    for uuid in ("one", "zwei \N{SNOWMAN}\n"):
        first = chat(image(list(uuid.encode())) | {"uuid": uuid})
        for _ in range(8):
            again = chat(bare(uuid))
            assert again.choices[0].message == first.choices[0].message
            assert (split.trace(again.id)["media_encoded"], split.trace(again.id)["media_reused"]) == (0, 1)
    with pytest.raises(openai.BadRequestError, match="Cache miss for image at index 0"):
        chat(bare("never sent"))
