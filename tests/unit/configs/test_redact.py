"""A name that only looks like a secret's keeps its value in `epd apply`, reports and logs."""

import pytest

from ray_epd.actors.control import preview
from ray_epd.configs import redact
from ray_epd.connectors import messages as m
from tests.unit.actors.control.test_applying import version


def test_a_plan_shows_changed_targets():
    old, new = (version(targets={"first_token": first, "token_gap": gap}) for first, gap in ((2, 0.1), (3, 0.05)))
    assert preview.differences(old, new) == [
        m.Difference("targets.first_token", "2.0", "3.0"),
        m.Difference("targets.token_gap", "0.1", "0.05"),
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("engine.long_prefill_token_threshold", 2048),
        ("engine.speculative_config.suffix_decoding_min_token_prob", 0.1),
        ("engine.override_generation_config.eos_token_id", [151643, 151645]),
        ("engine.hf_overrides.num_key_value_heads", 8),
        ("engine.hf_overrides.num_experts_per_token", 2),
        ("image_token", "<image>"),
        ("token_gap", "50ms"),
        ("api.allowed_headers", ["Content-Type"]),
        ("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "256"),
        ("RAY_AUTH_MODE", "token"),
    ],
)
def test_a_harmless_setting_is_shown(name, value):
    assert redact.redacted({name: value}, ()) == {name: value} and not list(redact.secrets_in({name: value}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hf_token", 123456),
        ("api.api_key", [123, 456]),
        ("API_KEY_PROD", "123456"),
        ("secret_key_base", 1234),
        ("VAULT_TOKEN_ID", "s.abcdef"),
        ("TOKEN_FOR_S3", "1234567890"),
        ("engine.extra.token.value", 1234),
        ("first_token_password", 1),
        ("developer_token", "abc"),
        ("MY_IMAGE_TOKEN", "abc"),
        ("headers", {"X-Thing": 1}),
    ],
)
def test_a_secret_stays_hidden_though_it_is_a_number_or_has_a_similar_name(name, value):
    assert redact.redacted({name: value}, ()) == {name: redact.HIDDEN}


@pytest.mark.parametrize("argument", [{"secret": "made-up-value"}, '{"outer": {"secret": "made-up-value"}}'])
def test_a_message_loses_a_secret_whether_its_argument_is_a_mapping_or_json_text(argument):
    assert redact.text("bad made-up-value", {"extra": argument}) == f"bad {redact.HIDDEN}"
