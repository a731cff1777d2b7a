"""The patches of vLLM's API layer and of FastAPI, in a proxy. `app/proxy/vllm_api/build.py` has their order."""

from ray_epd.connectors.upstream.entries import Patch

# Standing in for the engine

ENGINE_CLIENT = Patch(
    target="vllm.v1.engine.core_client:EngineCoreClient.make_async_mp_client",
    parameters="""
        vllm_config executor_class log_stats<0.35 collect_stats>=0.35 client_addresses client_count client_index
        renderer
    """,
    why="`AsyncLLM` would start an engine in the proxy. While it is built, this function returns our `Relay` instead.",
    until="`AsyncLLM` takes an engine client as an argument.",
)
LARGEST_MEDIA_ITEM = Patch(
    target="vllm.v1.engine.input_processor:InputProcessor.mm_encoder_cache_size",
    parameters=None,
    why="vLLM refuses a media item that is over decode's encoder budget, although prefill's budget may be larger.",
    until="The limit can be set apart from one engine's config.",
)
UNLOAD_LORA = Patch(
    target="vllm.entrypoints.openai.models.serving:OpenAIServingModels.unload_lora_adapter",
    parameters="request",
    why="vLLM removes an adapter only from the list of one API process. The whole fleet must forget it.",
    until="vLLM tells its engine client that an adapter was unloaded.",
)

# Tenants

BEAM_SEARCH = Patch(
    target="vllm.entrypoints.generate.beam_search.online:BeamSearchOnlineMixin.beam_search",
    parameters="prompt request_id params lora_request trace_headers session_id priority>=0.35 data_parallel_rank>=0.35",
    why="A tenant is charged the tokens of `usage`, and an engine client sees only the steps of a beam search.",
    until="vLLM tells a hook each request's usage.",
)

# Spans

SPAN_OF_REQUEST = Patch(
    target="vllm.v1.engine.output_processor:OutputProcessor.do_tracing",
    parameters="engine_core_output req_state iteration_stats",
    why="Only this method knows which request a span is written for, and we add that request's queue times.",
    until="vLLM has a hook that adds attributes to a request's span.",
)
SPAN_ATTRIBUTES = Patch(
    target="vllm.v1.engine.output_processor:instrument_manual",
    parameters="span_name start_time end_time attributes context kind",
    why="A request's span would have only decode's queue time. We add that of each stage as the span is written.",
    until="vLLM has a hook that adds attributes to a request's span.",
)

# Limits on text

TOKENIZE_PROMPT = Patch(
    target="vllm.renderers.base:BaseRenderer._tokenize_singleton_prompt_async",
    parameters="prompt params",
    why="vLLM tokenizes all of a text before it finds it too long, which takes unbounded memory and delays others.",
    until="vLLM has a hook that sees each text before it is tokenized.",
)
APPLY_CHAT_TEMPLATE = Patch(
    target="vllm.renderers.hf:HfRenderer._apply_chat_template_async",
    parameters=None,
    why="Some chat templates tokenize the chat themselves, so its text must be limited before they run.",
    until="vLLM has a hook that sees each text before it is tokenized.",
)
RENDER_CHAT = Patch(
    target="vllm.renderers.base:BaseRenderer.render_chat_async",
    parameters="conversations chat_params tok_params * prompt_extras skip_mm_cache",
    why="A chat's limit on tokens is not passed on to its template, so we note it here.",
    until="vLLM has a hook that sees each text before it is tokenized.",
)
TOKENIZE_ROUTE = Patch(
    target="vllm.entrypoints.serve.tokenize.serving:ServingTokenization.create_tokenize",
    parameters="request raw_request",
    why="The answer of `/tokenize` must stay within `limits`, and vLLM looks up its tokens' strings on the event loop.",
    until="vLLM looks up the strings in a thread, and its limit on tokens can change while it runs.",
)

# Work that would block the event loop

GRAMMAR_CHECK = Patch(
    target="vllm.sampling_params:SamplingParams._validate_structured_outputs",
    parameters="model_config structured_outputs_config tokenizer",
    why="vLLM compiles a grammar on the event loop to check it. We run that check in a thread, and skip it here.",
    until="vLLM checks grammars in a thread.",
)
SCORING_PROMPTS = Patch(
    target="vllm.entrypoints.generate.generative_scoring.serving:ServingGenerativeScoring._build_prompts",
    parameters="request tokenizer max_model_len",
    why="`/generative_scoring` tokenizes any amount of text on the event loop.",
    until="That route tokenizes through the renderer.",
)
SANITIZE_MESSAGE = Patch(
    target="vllm.entrypoints.serve.exception_handling.utils:sanitize_message",
    parameters="message",
    why="It takes quadratic time on an error that quotes a client's text. It is replaced wherever vLLM imports it.",
    until="vLLM shortens a message before it searches it for file paths.",
)
PARSED_BODY = Patch(
    target="fastapi.routing:Request",
    parameters=None,
    why="FastAPI would parse each body a second time, on the event loop. Our guard has already parsed it.",
    until="vLLM's `build_app` takes a class for its routes.",
)
BODY_VALIDATION = Patch(
    target="fastapi.dependencies.utils:request_body_to_args",
    parameters="body_fields received_body embed_body_fields",
    why="FastAPI validates a body on the event loop, and pydantic reports every bad entry of a long list.",
    until="vLLM's `build_app` takes a class for its routes.",
)
INVOCATION_VALIDATORS = Patch(
    target="vllm.entrypoints.serve.sagemaker.api_router:pydantic",
    parameters=None,
    why="`/invocations` makes validators of its own while the app is built. They too must stop at the first bad entry.",
    until="That route validates through FastAPI, or vLLM's request types stop at the first bad entry.",
)

# Statuses

RENDER_MESSAGES = Patch(
    target="vllm.renderers.base:BaseRenderer.render_messages_async",
    parameters="messages params",
    why="vLLM answers 500 if a client's embeddings do not load, which should be a 400. It also answers 500 to a valid "
    "tool output of `/v1/responses` that has an id, a status and a list of parts. And it makes one item of each "
    "part, whereas a document has many.",
    until="vLLM raises a validation error for such embeddings, renders such an output, and takes documents.",
)
RESPONSE_ITEM_READER = Patch(
    target="vllm.entrypoints.openai.responses.utils:_construct_message_from_response_item",
    parameters="item prev_msg tool_reference_names>=0.35",
    why="Of an assistant's message in `/v1/responses`, vLLM reads only the first part, and answers 500 to a refusal.",
    until="vLLM reads all parts of such a message, of both kinds.",
)
