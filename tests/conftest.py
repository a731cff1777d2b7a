import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def lone():
    """One proxy without engines for all modules, since importing vLLM is slow. Leave it as you found it."""
    from tests.support.checkpoints import checkpoint
    from tests.support.lone_proxy import lone_proxy

    engine = {"enable_prompt_embeds": True, "enable_mm_embeds": True}
    api = {"enable_scale_out": True, "enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    api["allowed_origins"] = ["https://a.test"]
    with lone_proxy(checkpoint("qwen_vl"), engine, api=api) as server:
        yield server
