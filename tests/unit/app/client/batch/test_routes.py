"""What the flags become on each route. tests/contracts/of_vllm_routes.py checks the names against vLLM."""

import pytest

from tests.unit.app.client.batch.desk import line

FLAGS = {"max_tokens": 8, "temperature": 0.5, "model": "lora"}
OTHERS = {"temperature": 0.5, "model": "lora", "priority": 10}


@pytest.mark.parametrize(
    ("url", "body", "sent"),
    [
        ("/v1/chat/completions", {}, {"max_tokens": 8, **OTHERS}),
        ("/v1/chat/completions", {"max_completion_tokens": 3}, {"max_completion_tokens": 3, **OTHERS}),
        ("/v1/completions", dict.fromkeys([*FLAGS, "priority"]), {"max_tokens": 8, **OTHERS}),
        ("/v1/completions", {"max_tokens": 0, "temperature": 0}, OTHERS | {"max_tokens": 0, "temperature": 0}),
        ("/v1/responses", {}, {"max_output_tokens": 8, **OTHERS}),
        ("/v1/responses/", {"max_output_tokens": None}, {"max_output_tokens": 8, **OTHERS}),
        ("/v1/responses/render", {}, {"max_output_tokens": 8, **OTHERS}),
        ("/v1/responses", {"max_output_tokens": 3}, {"max_output_tokens": 3, **OTHERS}),
        ("/v1/messages", {}, {"max_tokens": 8, **OTHERS}),
    ],
)
def test_a_flag_fills_the_route_s_own_field_unless_the_request_has_a_value(desk, url, body, sent):
    desk.write(line("a", url=url, body=body))
    desk.run(**FLAGS)
    assert desk.server.bodies == [sent]
