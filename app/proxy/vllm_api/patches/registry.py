"""Lists the patches, in the order in which they are applied. `build.py` calls `apply` once for each stage.

The order matters: where two patches wrap the same method, the later one runs first. docs/internals.md lists the private
names that each relies on.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, NamedTuple

from ray_epd.app.proxy.vllm_api.patches import long_text, no_engine, refusals, stalls, validation

BuildStage = Literal["building_llm", "llm_built", "building_app", "app_built"]


class PatchTargets(NamedTuple):
    """The parts of the API layer that a stage's patches need."""

    client: Any = None  # our stand-in for the client of an engine
    llm: Any = None  # vLLM's AsyncLLM
    state: Any = None  # the FastAPI application's state, once vLLM's `init_app_state` has filled it


class ApiPatch(NamedTuple):
    name: str
    stage: BuildStage
    why: str
    apply: Callable[[PatchTargets], AbstractContextManager[None] | None]  # a temporary patch returns a context manager


PATCHES = (
    ApiPatch(
        "no_engine",
        "building_llm",
        "AsyncLLM takes no engine client, and would start an engine in the proxy.",
        lambda targets: no_engine.using_client(targets.client),
    ),
    ApiPatch(
        "unprocessable_media",
        "llm_built",
        "vLLM answers 500 if a client's embeddings do not load, or its media does not fit its prompt.",
        lambda targets: refusals.refuse_unprocessable_media(targets.llm.renderer),
    ),
    ApiPatch(
        "validation",
        "building_app",
        "FastAPI validates a body on the event loop, and pydantic reports every bad entry of a long list.",
        lambda _: validation.bounded(),
    ),
    ApiPatch(
        "long_text",
        "app_built",
        "vLLM tokenizes all of a text before it finds it too long, and other requests wait meanwhile.",
        lambda targets: long_text.install(targets.llm.renderer, targets.state.serving_tokenization),
    ),
    ApiPatch(
        "stalls",  # after long_text, so that this patch's cheap limit on characters is checked first
        "app_built",
        "A large batch, grammar, text or error message would block the event loop, or take unbounded memory.",
        lambda targets: stalls.prevent(targets.llm, targets.state),
    ),
    ApiPatch(
        "internal_options",
        "app_built",
        "A client could set our plugins' fields in `vllm_xargs`, which vLLM reads before it calls our engine client.",
        lambda targets: refusals.refuse_internal_options(targets.llm),
    ),
)


def apply(stage: BuildStage, targets: PatchTargets) -> ExitStack:
    """Applies the patches of one stage.

    For a `building_` stage, use the result in a `with` statement. Leaving the block undoes the temporary patches.
    """
    with ExitStack() as temporary:
        for patch in PATCHES:
            if patch.stage == stage and (block := patch.apply(targets)) is not None:
                temporary.enter_context(block)
        return temporary.pop_all()
