import json
import subprocess
import sys
from collections import Counter

import pytest

from ray_epd.app.gateway import fields
from ray_epd.app.gateway.choice import Backend, ranked
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.platform.gateway import parse_gateway

SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
LATER = [{"role": "assistant", "content": "Because."}, {"role": "user", "content": "And?"}]


def sides(**shares):
    backends = [Backend(name, share, health="up") for name, share in shares.items()]
    return [ranked(backends, str(number))[0].name for number in range(5000)]


def conversation(**body):
    return fields.read(json.dumps(body).encode(), "application/json").conversation


def about(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_conversations_are_split_by_the_shares_in_any_order():
    assert Counter(sides(old=9, new=1))["new"] / 5000 == pytest.approx(0.1, abs=0.015)
    assert sides(old=9, new=1) == sides(new=1, old=9)


def test_a_growing_share_only_gains_conversations():
    moves = set(zip(sides(old=9, new=1), sides(old=1, new=1), strict=True))
    assert moves == {("old", "old"), ("old", "new"), ("new", "new")}


def test_a_silent_application_is_the_last_resort_and_one_that_is_down_is_none():
    backends = [Backend("a", 1e9, health="down"), Backend("b", 1e9, health="silent"), Backend("c", 1, health="up")]
    assert [backend.name for backend in ranked(backends, "any")] == ["c", "b"]


def test_all_turns_of_a_conversation_have_one_start_in_every_api():
    marked = {"role": "user", "content": [{"type": "text", "text": "Why?", "cache_control": {"type": "ephemeral"}}]}
    turns = [
        conversation(messages=[SYSTEM, QUESTION]),
        conversation(messages=[SYSTEM, QUESTION, *LATER], temperature=1),
        conversation(system="Be brief.", messages=[marked]),
        conversation(instructions="Be brief.", input="Why?"),
        conversation(instructions="Be brief.", input=[QUESTION, *LATER]),
    ]
    assert len(set(turns)) == 1 and turns[0]


def test_conversations_differ_by_their_system_prompt_question_or_image():
    chats = [[SYSTEM, QUESTION], [QUESTION], [SYSTEM, LATER[1]], about("data:a"), about("data:b")]
    starts = [*(conversation(messages=chat) for chat in chats), conversation(prompt=[1]), conversation(prompt=[2])]
    assert len(set(starts)) == len(starts)


def test_a_list_of_applications_means_equal_shares():
    assert parse_gateway({"applications": ["a", "b"]}).applications == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ({}, "applications: Field required"),
        ({"applications": "a"}, "as in .vlm, ocr."),
        ({"applications": ["a", "a"]}, "'a' is listed twice"),
        ({"applications": {"a": 0}}, "a share above 0"),
        ({"applications": {"a": -1}}, "applications.a: "),
        ({"applications": ["a"], "bodysize": 1}, "the nearest valid one is 'body_size'"),
    ],
)
def test_a_mistake_in_the_config_is_named(args, says):
    with pytest.raises(DeploymentError, match=says):
        parse_gateway(args)


def test_the_import_path_names_the_function_even_after_the_package_is_imported():
    script = "import ray_epd.app.gateway.choice, ray_epd.app; assert callable(ray_epd.app.gateway)"
    subprocess.run([sys.executable, "-c", script], check=True)
