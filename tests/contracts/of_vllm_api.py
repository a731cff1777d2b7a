"""vLLM's real API layer still goes through each name that we replace, in the way that our replacement expects."""

import asyncio
import io
import os
import pickle
import sys
import time
from base64 import b64encode
from unittest.mock import MagicMock, patch

import httpx
import pytest
from PIL import Image
from prometheus_client import REGISTRY
from vllm import SamplingParams
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason, output_processor
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.metrics.stats import IterationStats

from ray_epd.app.proxy.observe import spans
from ray_epd.app.proxy.observe.trace import Stage, Trace
from ray_epd.app.proxy.vllm_api import request_metrics
from ray_epd.app.proxy.vllm_api.engine_client import Relay
from ray_epd.app.proxy.vllm_api.patches import long_text, refusals, registry, stalls, validation

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MAKE_CLIENT = vars(EngineCoreClient)["make_async_mp_client"]


def spy(owner, name):
    """Fails if there is no such attribute."""
    return patch.object(owner, name, MagicMock(wraps=getattr(owner, name)))


def png(shade):
    Image.new("RGB", (64, 64), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def image(shade=None, uuid=None):
    """A chat with one image. Without a shade, it has only the `uuid`."""
    url = shade and {"url": f"data:image/png;base64,{b64encode(png(shade)).decode()}"}
    return [{"role": "user", "content": [{"type": "image_url", "image_url": url, "uuid": uuid}]}]


def test_async_llm_takes_our_relay_from_make_async_mp_client(api):
    assert isinstance(api.llm.engine_core, Relay)
    assert api.post(TEXT, prompt="a").json()["usage"]["completion_tokens"] == 1
    assert vars(EngineCoreClient)["make_async_mp_client"] is MAKE_CLIENT


def test_do_tracing_writes_a_span_with_our_waiting_through_instrument_manual():
    unset = dict.fromkeys(("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"))
    ours = {"request_id": "a", "external_req_id": "a", "prompt_token_ids": [1], "arrival_time": time.time()}
    request = EngineCoreRequest(**unset, **ours, sampling_params=SamplingParams(detokenize=False))
    stats = {"collect_stats" if os.environ["EXPECTED_VLLM"] == "0.35" else "log_stats": True}
    processor = output_processor.OutputProcessor(None, **stats, tracing_enabled=True)

    async def answer():
        processor.add_request(request, None)
        output = EngineCoreOutput("a", [7], finish_reason=FinishReason.LENGTH)
        processor.process_outputs([output], time.monotonic(), IterationStats())

    with patch.object(output_processor, "instrument_manual") as write:
        spans.add_waiting(processor, lambda: Trace(stages=[Stage("encode", "encoder-0", 0, 90, queued_ms=70)]))
        asyncio.run(answer())
    attributes = write.call_args.kwargs["attributes"]
    assert (attributes["epd.latency.time_in_queue.encode"], attributes["gen_ai.request.id"]) == (0.07, "a")


def test_an_error_put_into_request_states_reaches_that_client_alone(api):
    with patch.object(api.llm.engine_core, "error", GracefulHTTPError("no worker", httpx.codes.SERVICE_UNAVAILABLE)):
        answer = api.post(TEXT, prompt="a")
    assert answer.status_code == 503 and "no worker" in answer.text
    assert not api.llm.output_processor.request_states and api.post(TEXT, prompt="a").status_code == 200


def test_a_failed_request_needs_no_real_server_in_the_applications_state(api):
    with patch.object(api.llm.engine_core, "error", RuntimeError("a bug")):
        answer = api.post(TEXT, prompt="a")
    assert answer.json()["error"]["code"] == 500 and not vars(api.state.server)


def test_mm_encoder_cache_size_decides_which_item_is_too_large(api):
    with patch.object(api.llm.input_processor, "mm_encoder_cache_size", 1):
        assert api.post(CHAT, messages=image(1)).status_code == 400
    assert api.post(CHAT, messages=image(1)).status_code == 200


def test_a_logger_makes_the_metrics_of_requests_through_its_three_classes(built):
    """They are `_gauge_cls`, `_counter_cls` and `_histogram_cls`."""
    one_of_each = {"vllm:num_requests_running", "vllm:prompt_tokens", "vllm:time_to_first_token_seconds"}
    for logger in [request_metrics._Logger(built.vllm) for _ in range(2)]:
        assert one_of_each <= {family.name for family in logger.registry.collect()}
    assert not one_of_each & {family.name for family in REGISTRY.collect()}


def test_each_prompt_passes_add_request_and_the_check_of_its_grammar(api):
    check, inputs = SamplingParams._validate_structured_outputs, api.llm.input_processor
    with (
        spy(api.llm, "add_request") as added,
        patch.object(SamplingParams, "_validate_structured_outputs", autospec=True, side_effect=check) as checked,
    ):
        assert api.post(TEXT, prompt="a", structured_outputs={"choice": ["a", "b"]}).status_code == 200
    _, prompt, params = added.call_args.args
    assert prompt["prompt_token_ids"] and checked.call_args.args[0].structured_outputs is params.structured_outputs
    assert checked.call_args.args[1:] == (inputs.model_config, inputs.structured_outputs_config, inputs.tokenizer)


def test_text_is_rendered_and_tokenized_where_we_count_it(api):
    with (
        spy(api.renderer, "render_messages_async") as rendered,
        spy(api.renderer, "_apply_chat_template_async") as applied,
        spy(api.renderer, "_tokenize_singleton_prompt_async") as tokenized,
    ):
        assert api.post(CHAT, messages=[{"role": "user", "content": "Hello"}]).status_code == 200
    assert rendered.called and "Hello" in tokenized.call_args.args[0]["prompt"]
    assert applied.call_args.kwargs["tokenize"] is False
    assert [len(arg) for arg in applied.call_args.args if isinstance(arg, list)] == [1]


def test_tokenize_goes_through_create_tokenize_and_extract_prompt_components(api):
    serving = api.state.serving_tokenization
    extract = serving._extract_prompt_components
    with spy(serving, "create_tokenize") as created, spy(serving, "_extract_prompt_components") as extracted:
        tokens = api.post("/tokenize", prompt="Hello you").json()["tokens"]
    assert created.call_args.args[0].return_token_strs is False
    assert list(extract(*extracted.call_args.args).token_ids) == tokens


def test_generative_scoring_builds_its_prompts_in_a_coroutine_that_runs_on_any_loop(api):
    scoring = api.state.serving_generative_scoring
    build_prompts = scoring._build_prompts
    with spy(scoring, "_build_prompts") as called:
        api.post("/generative_scoring", query="a", items=["b"], label_token_ids=[1, 2])
    assert called.call_args.args[0].query == "a" and not called.call_args.kwargs
    assert asyncio.run(build_prompts(*called.call_args.args))


def test_error_handlers_find_sanitize_message_in_their_own_modules(api, monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.entrypoints.") and vars(module).get("sanitize_message") is sanitize_message:
            monkeypatch.setattr(module, "sanitize_message", stalls._sanitize_briefly)
    assert len(api.post(TEXT, prompt="a", model="m" * 100_000).text) < 20_000


@pytest.mark.parametrize(("keys", "guards"), [(None, True), ([""], False)])
def test_one_empty_key_turns_vllms_guard_off_whatever_the_environment(built, monkeypatch, keys, guards):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    args, config = pickle.loads(built.pickled())
    args.api_key = keys
    app = build_app(args, ("generate",), config.model_config)
    assert (AuthenticationMiddleware in [layer.cls for layer in app.user_middleware]) == guards


def test_invocations_makes_its_adapters_through_its_modules_pydantic(api):
    assert api.adapters.called and api.post("/invocations", prompt="a").status_code == 200


def test_fastapi_reads_and_validates_bodies_through_the_names_that_we_replace(api):
    read = validation._ParsedRequest.json
    with (
        patch.object(validation._ParsedRequest, "json", autospec=True, side_effect=read) as parsed,
        spy(validation, "_field_failing_fast") as swapped,
    ):
        answer = api.post(CHAT, messages=[{}] * 5000)
    assert parsed.called and answer.status_code == 400
    field = swapped.call_args.args[0]
    assert validation._field_failing_fast(field)._type_adapter is not field._type_adapter
    # Without `_use_prebuilt`, the inner model would report each of the 5000.
    assert 0 < len(validation._field_failing_fast(field).validate({"messages": [{}] * 5000})[1]) < 500


def test_the_registry_applies_each_stages_patches_in_order(monkeypatch):
    calls, llm, state = MagicMock(), MagicMock(), MagicMock()
    for module, name in [
        (refusals, "refuse_unprocessable_media"),
        (long_text, "install"),
        (stalls, "prevent"),
        (refusals, "refuse_internal_options"),
    ]:
        monkeypatch.setattr(module, name, getattr(calls, name))
        getattr(calls, name).return_value = None
    registry.apply("llm_built", registry.PatchTargets(llm=llm))
    registry.apply("app_built", registry.PatchTargets(llm=llm, state=state))
    assert [(name, args) for name, args, _ in calls.mock_calls] == [
        ("refuse_unprocessable_media", (llm.renderer,)),
        ("install", (llm.renderer, state.serving_tokenization)),
        ("prevent", (llm, state)),
        ("refuse_internal_options", (llm,)),
    ]


def test_a_temporary_patch_ends_with_its_stage():
    before = validation.sagemaker.pydantic
    with registry.apply("building_app", registry.PatchTargets()):
        assert validation.sagemaker.pydantic is not before
    assert validation.sagemaker.pydantic is before
