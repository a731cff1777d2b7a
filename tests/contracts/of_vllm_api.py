"""vLLM's real API layer still goes through each name that we replace, in the way that our replacement expects."""

import asyncio
import inspect
import io
import pickle
import re
from base64 import b64encode
from functools import wraps
from threading import current_thread
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

import httpx
import pytest
from PIL import Image
from prometheus_client import REGISTRY
from transformers import PreTrainedTokenizerBase
from vllm import SamplingParams
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.exceptions import GracefulHTTPError
from vllm.inputs import tokens_input
from vllm.renderers import ChatParams, hf, kimi_k3
from vllm.v1.engine import async_llm, output_processor
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.structured_output import backend_xgrammar

from ray_epd.app.proxy.admission.guard import REFUSED_ROUTES
from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange
from ray_epd.app.proxy.http.route_names import OF_VLLM
from ray_epd.app.proxy.observe.trace import Stage, Trace
from ray_epd.app.proxy.vllm_api import build, request_metrics
from ray_epd.app.proxy.vllm_api.engine_client import Relay
from ray_epd.app.proxy.vllm_api.patches import long_text, validation
from ray_epd.configs.schema import LimitsConfig
from tests.contracts.api_layer import relayed_llm
from tests.contracts.releases import FROM_0_36

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LONG = "a b c " * 13_000  # too many tokens, but too few characters for vLLM to refuse it by their number
MAKE_CLIENT = vars(EngineCoreClient)["make_async_mp_client"]


def spy(owner, name):
    """Fails if there is no such attribute."""
    return patch.object(owner, name, MagicMock(wraps=getattr(owner, name)))


def said(content):
    return [{"role": "user", "content": content}]


def image():
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
    return said([{"type": "image_url", "image_url": {"url": url}}])


def test_async_llm_takes_our_relay_from_make_async_mp_client(api):
    assert isinstance(api.llm.engine_core, Relay)
    assert api.post(TEXT, prompt="a").json()["usage"]["completion_tokens"] == 1
    assert vars(EngineCoreClient)["make_async_mp_client"] is MAKE_CLIENT


def test_do_tracing_writes_a_span_with_our_waiting_through_instrument_manual(built):
    args, config = pickle.loads(built.pickled())
    config.observability_config.otlp_traces_endpoint = "unused"  # nothing dials it, since no tracer is made

    async def answer(llm):
        trace = Trace(stages=[Stage("encode", "encoder-0", 0, 90, queued_ms=70)])
        with Exchange(Capacity(LimitsConfig()), trace):
            async for _ in llm.generate(tokens_input([5]), SamplingParams(n=2), "a"):
                pass

    with patch.object(async_llm, "init_tracer"), patch.object(output_processor, "instrument_manual") as write:
        asyncio.run(answer(relayed_llm(args, config, loggers=[request_metrics._Logger])))
    spans = [call.kwargs["attributes"] for call in write.call_args_list]
    assert [(span["epd.latency.time_in_queue.encode"], span["gen_ai.request.id"]) for span in spans] == [
        (0.07, "a")
    ] * 2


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
        assert api.post(CHAT, messages=image()).status_code == 400
    assert api.post(CHAT, messages=image()).status_code == 200


def test_a_logger_makes_the_metrics_of_requests_through_its_three_classes(built):
    """They are `_gauge_cls`, `_counter_cls` and `_histogram_cls`."""
    one_of_each = {"vllm:num_requests_running", "vllm:prompt_tokens", "vllm:time_to_first_token_seconds"}
    for logger in [request_metrics._Logger(built.vllm) for _ in range(2)]:
        assert one_of_each <= {family.name for family in logger.registry.collect()}
    assert not one_of_each & {family.name for family in REGISTRY.collect()}


def test_a_logger_records_a_request_under_the_worker_that_answered(built):
    worker, membership = SimpleNamespace(role="decode", id="decode-0"), MagicMock()
    membership.members.workers = [worker]
    metrics = request_metrics.RequestMetrics(membership, lambda: worker)
    stats = IterationStats()
    stats.num_generation_tokens = 3
    StatLoggerManager(built.vllm, [0], [metrics.logger], enable_default_loggers=False).record(None, stats)
    (logger,) = metrics._loggers.values()
    for registry, tokens in ((logger.registry, 3), (metrics.own.registry, 0)):
        (family,) = [family for family in registry.collect() if family.name == "vllm:generation_tokens"]
        assert family.samples[0].value == tokens


def test_each_prompt_passes_our_add_request(api):
    answer = api.post(TEXT, prompt="a", vllm_xargs={"kv_transfer_params": 1})
    assert answer.status_code == 400 and "ray-epd drives the engines itself" in answer.text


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


def test_a_temporary_patch_ends_with_its_block():
    before = validation.sagemaker.pydantic
    with validation.bounded():
        assert validation.sagemaker.pydantic is not before
    assert validation.sagemaker.pydantic is before


def test_each_route_is_named_for_the_metrics_or_is_refused(api):
    """Before you list a new route, decide whether `limits` bound its work, and whether it is for the operator."""
    answered_by_us, pages = {"/health", "/metrics"}, {"/docs", "/docs/oauth2-redirect", "/redoc"}
    assert {route.path for route in api.app.routes} - {*OF_VLLM, *REFUSED_ROUTES} <= answered_by_us | pages


def test_the_render_fingerprint_is_ready_before_a_client_asks(api):
    assert bool(vars(api.renderer).get("fingerprint")) == FROM_0_36


class TestWithOurLimits:
    """These come last, since the patches stay."""

    @pytest.fixture(scope="class", autouse=True)
    def patched(self, api):
        build._add_limits(api.renderer, api.state, ("generate",))

    @pytest.fixture
    def limit(self, api):
        usual = api.guard.limits
        yield lambda **limits: setattr(api.guard, "limits", LimitsConfig(**limits))
        api.guard.limits = usual

    def test_a_grammar_is_checked_once_and_in_a_thread(self, api):
        threads = []
        with patch.object(backend_xgrammar, "validate_xgrammar_grammar", lambda _: threads.append(current_thread())):
            assert api.post(TEXT, prompt="a", structured_outputs={"choice": ["a", "b"]}).status_code == 200
        assert [thread.name.startswith("grammar") for thread in threads] == [True]
        assert api.post(TEXT, prompt="a", structured_outputs={"grammar": " "}).status_code == 400

    @pytest.mark.parametrize("path", [TEXT, CHAT])
    def test_a_text_far_beyond_the_context_is_refused_from_its_start(self, api, path):
        body, lengths = {"prompt": LONG} if path == TEXT else {"messages": said(LONG)}, []
        tokenize = PreTrainedTokenizerBase.__call__

        @wraps(tokenize)
        def noting(tokenizer, text, *args, **options):
            lengths.append(len(text if isinstance(text, str) else "".join(text)))
            return tokenize(tokenizer, text, *args, **options)

        with patch.object(PreTrainedTokenizerBase, "__call__", noting):
            answer = api.post(path, **body)
        assert answer.status_code == 400 and "maximum context length" in answer.text
        assert 0 < sum(lengths) < len(LONG) / 4
        assert api.post(path, **body, truncate_prompt_tokens=9).status_code == 200

    @pytest.mark.parametrize(
        ("path", "body"),
        [
            (TEXT, {"prompt": LONG}),
            (CHAT, {"messages": said(LONG)}),
            ("/generative_scoring", {"query": LONG, "items": ["b"], "label_token_ids": [1, 2]}),
        ],
        ids=["text", "chat", "scoring"],
    )
    def test_text_counts_against_the_limit_on_memory(self, api, limit, path, body):
        limit(memory=8 << 20)
        answer = api.post(path, **body)
        assert answer.status_code == 413 and "tokenizing this much text" in answer.text

    def test_a_chat_whose_template_tokenizes_it_is_refused_before_that(self, api):
        with (
            patch.object(api.llm.model_config, "enable_prompt_embeds", True),
            patch.object(hf, "_ensure_prompt_embeds_placeholder_token"),  # too late to add one to this tokenizer
            spy(long_text, "count_chat") as counted,
        ):
            answer = api.post(CHAT, messages=said(LONG))
        assert answer.status_code == 400 and "maximum context length" in answer.text
        assert len(counted.call_args.args[0]) == 1

    def test_a_template_that_always_tokenizes_has_its_text_counted(self):
        """Kimi K3's and Qwen4's renderers call it with these arguments, and without `tokenize`."""
        assert re.search(r"_apply_chat_template_async\(\w*conversation, params\)", inspect.getsource(kimi_k3))
        template = AsyncMock()

        async def render():
            with Exchange(Capacity(LimitsConfig(memory=8 << 20))):
                await long_text._checking_chats(None, template)(said(LONG), ChatParams())

        with pytest.raises(GracefulHTTPError, match="much text"):
            asyncio.run(render())
        assert not template.called

    def test_tokenize_names_its_tokens_and_bounds_their_number(self, api, limit):
        answer = api.post("/tokenize", prompt="Hello you", return_token_strs=True).json()
        assert answer["token_strs"] == api.renderer.tokenizer.convert_ids_to_tokens(answer["tokens"])
        assert api.post("/tokenize", prompt="a", model="unknown").status_code == 404
        limit(json_values=64)
        answer = api.post("/tokenize", prompt="a b " * 400)
        assert answer.status_code == 413 and "number of tokens" in answer.text

    def test_generative_scoring_builds_its_prompts_on_another_loop(self, api):
        with spy(api.llm.engine_core, "add_request_async") as added:
            api.post("/generative_scoring", query="a", items=["b", "c"], label_token_ids=[1, 2])
        assert added.call_count == 2

    def test_an_error_that_quotes_a_long_text_is_cut(self, api):
        assert len(api.post(TEXT, prompt="a", model="m" * 100_000).text) < 20_000

    def test_embeddings_that_do_not_load_are_the_clients_mistake(self, api):
        part = {"type": "image_embeds", "image_embeds": b64encode(b"no tensor").decode()}
        with patch.object(api.llm.model_config.multimodal_config, "enable_mm_embeds", True):
            assert api.post(CHAT, messages=said([part])).status_code == 400
