"""Builds vLLM's own API layer, with our `Relay` in place of the client of an engine."""

import asyncio
import pickle
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any

from starlette.types import ASGIApp
from vllm import envs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.plugins import load_general_plugins
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from ray_epd.actors.engine import handoff
from ray_epd.actors.engine.client import lora_request
from ray_epd.actors.weights import model_files
from ray_epd.app.proxy.admission.early_refusal import HoldingStreams
from ray_epd.app.proxy.admission.guard import REFUSED_ROUTES
from ray_epd.app.proxy.media import setup as media
from ray_epd.app.proxy.media.addresses import Network
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.media.checks import MediaChecks
from ray_epd.app.proxy.media.rendered import RenderedMedia
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.adapters import Adapters
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.vllm_api import metering
from ray_epd.app.proxy.vllm_api.engine_client import Relay
from ray_epd.app.proxy.vllm_api.llm import RelayedLLM
from ray_epd.app.proxy.vllm_api.patches import grammars, long_text, refusals, stalls, validation
from ray_epd.app.proxy.vllm_api.request import Model
from ray_epd.app.proxy.vllm_api.request_metrics import RequestMetrics
from ray_epd.app.proxy.vllm_api.system_prompt import Preambles
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.upstream import vllm_version
from ray_epd.connectors.upstream.patches import api as patches

_TASKS = ("generate", "transcription")
_REFUSED_ENVIRONMENT = ("VLLM_ENABLE_RESPONSES_API_STORE", "VLLM_SERVER_DEV_MODE")


async def start(
    ours: Config,
    api: str,
    membership: Membership,
    pipeline: Pipeline,
    observer: Observer,
    media_cache: MediaCache,
    media_networks: Sequence[Network],
    lifetime: AsyncExitStack,
) -> tuple[ASGIApp, Callable[[], bool]]:
    """Builds vLLM's application, and returns it once the workers have loaded the model.

    Also returns a function that tells whether vLLM's output loop has died. Most of the building happens while the
    workers load their weights. The application runs until `lifetime` is closed. `api` is the digest of the settings
    that a proxy depends on, from `digests.api`.

    Call this only once in a process, since it patches vLLM and FastAPI.
    """
    for name in _REFUSED_ENVIRONMENT:
        if getattr(envs, name):
            raise DeploymentError(f"{name} is not supported: it changes one process, not a fleet. Unset it")
    await asyncio.to_thread(load_general_plugins)  # they bring models, tokenizers and parsers
    configured = await _front_end(membership, api)
    args, config = await asyncio.to_thread(pickle.loads, configured)  # from our own worker, through Ray
    config.kv_transfer_config = config.ec_transfer_config = None
    # The config comes from a worker. vLLM turned these two options on there because of our plugins, so undo that.
    if multimodal := config.model_config.multimodal_config:
        multimodal.enable_mm_embeds, multimodal.allow_missing_mm_embeddings = args.enable_mm_embeds, False

    adapters = Adapters(membership, api, lora_request)
    relay = Relay(
        Model(config, handoff.kind(ours).cuts_last_token, membership.embeddings), pipeline, observer, adapters.add
    )
    metrics = RequestMetrics(membership, lambda: relay.answering)
    llm = await asyncio.to_thread(_async_llm, args, config, relay, [] if args.disable_log_stats else [metrics.logger])
    observer.of_vllm = metrics.collect
    await media_cache.attach(llm.renderer, api)
    media.install(llm.renderer, media_cache, media_networks)

    loaded = await _loaded(membership, api)
    if misfit := await asyncio.to_thread(model_files.misfit, ours, [worker.files for worker in loaded]):
        raise DeploymentError(
            f"the {misfit} of '{ours.model}' on this node is not the one that the workers started with; "
            "put the old files back, or deploy a config whose `model` names the new ones by another path"
        )
    relay.tasks = tuple(task for task in loaded[0].tasks if task in _TASKS)
    config.model_config.max_model_len = min(worker.limits.sequence for worker in loaded)
    configured_budget = llm.input_processor.mm_encoder_cache_size

    def follow_budgets(_: m.Members) -> None:
        """Raises vLLM's limit on a media item's size to the largest encoder budget of any prefill or decode worker."""
        budgets = [w.limits.embeddings for w in membership.usable if w.role != "encoder" and w.address]
        patches.LARGEST_MEDIA_ITEM.replace(llm.input_processor, max([configured_budget, *budgets]))

    membership.subscribe(follow_budgets)

    app = await _application(args, llm, relay.tasks)
    adapters.attach(app.state.openai_serving_models)
    _add_limits(llm.renderer, app.state, relay.tasks)
    if "generate" in relay.tasks:
        RenderedMedia(media_cache, MediaChecks(config.model_config)).attach(app.state.serving_tokens)
    if any(w.cache and w.cache.sparse for w in loaded):
        relay.preambles = Preambles(app)
    metering.cover_beam_searches()
    await lifetime.enter_async_context(app.router.lifespan_context(app))
    envs.enable_envs_cache()  # as vLLM's engines do, since some variables are read for each token
    return HoldingStreams(app), lambda: not llm.is_running


def _async_llm(args: Any, config: Any, relay: Relay, loggers: list[type]) -> RelayedLLM:
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    return RelayedLLM(config, relay, log_requests=args.enable_log_requests, loggers=loggers)


async def _application(args: Any, llm: RelayedLLM, tasks: tuple[str, ...]) -> Any:
    """Returns vLLM's FastAPI application, with the handlers of its routes in its `state`."""
    args.api_key = [""]  # turns vLLM's key check off (None would mean VLLM_API_KEY); `KeyGuard` checks instead
    with validation.bounded():
        app = build_app(args, tasks, llm.model_config)
    for route in app.routes:
        if route.path in REFUSED_ROUTES:
            route.include_in_schema = False
    app.state.server = SimpleNamespace()  # vLLM's error handler expects a uvicorn server here
    await init_app_state(llm, app.state, args, tasks)
    if vllm_version.HAS_RENDER_FINGERPRINT:
        # Otherwise the first client to ask would have vLLM hash files, and perhaps ask a hub, on the event loop.
        await asyncio.to_thread(lambda: llm.renderer.fingerprint)
    return app


def _add_limits(renderer: Any, state: Any, tasks: tuple[str, ...]) -> None:
    """Applies the patches that bound the work of one request, and that answer its mistakes with a 4xx status."""
    refusals.check_messages(renderer)
    refusals.read_whole_answers()
    long_text.install(renderer, state.serving_tokenization)
    grammars.install()
    stalls.shorten_errors()
    if "generate" in tasks:
        stalls.tokenize_aside(state.serving_generative_scoring)


async def _front_end(membership: Membership, api: str) -> bytes:
    """Waits for the fleet to resolve vLLM's config for the digest `api`. Returns the pickled arguments and config."""
    while api not in membership.members.apis:
        await membership.changed()
    while not isinstance(found := await membership.ask_fleet(m.GetFrontEnd(api)), m.Blob):
        await asyncio.sleep(0.2)
    return found.data


async def _loaded(membership: Membership, api: str) -> list[m.Member]:
    """Waits for prefill and decode workers whose config matches the digest `api` to load the model, and returns them.

    At the fleet's first start it waits for all such workers. A proxy that starts later waits for just one.
    """
    while True:
        members = membership.members
        ours = [w for w in members.workers if w.role != "encoder" and w.settings in members.apis.get(api, ())]
        loaded = [worker for worker in ours if worker.address]
        if loaded and (members.started or loaded == ours):
            return loaded
        await membership.changed()
