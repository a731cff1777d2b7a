"""Each of vLLM's routes that generates reads the flags of `epd batch` from the fields in which we put them."""

import pytest
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.generate.base.serving import PRIORITY_HEADER
from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from ray_epd.app.client.batch import routes


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("/v1/chat/completions", ChatCompletionRequest),
        ("/v1/chat/completions/batch", BatchChatCompletionRequest),
        ("/v1/completions", CompletionRequest),
        ("/v1/responses", ResponsesRequest),
        ("/v1/messages", AnthropicMessagesRequest),
    ],
)
def test_a_route_has_the_fields_that_the_flags_fill(path, model):
    fields = model.model_fields.keys()
    assert fields & {"max_tokens", "max_completion_tokens", "max_output_tokens"} == set(routes.max_tokens_fields(path))
    assert fields >= {"model", "temperature"} and ("priority" in fields or path == "/v1/messages")


def test_a_header_carries_the_priority():
    assert PRIORITY_HEADER == routes.PRIORITY_HEADER
