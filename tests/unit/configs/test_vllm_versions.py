"""How the installed vLLM is recognised, and how a config is tied to it."""

import pickle

import pytest

from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, parse
from ray_epd.configs.vllm_args import SUPPORTED, installed_vllm
from tests.support.fake_vllm import fake_vllm

MODEL = {"model": "m"}


@pytest.mark.parametrize(
    ("version", "release", "is_tested"),
    [
        ("0.32.0+cpu", (0, 32), True),
        ("0.35.0+empty", (0, 35), True),
        ("0.36.0", (0, 36), True),
        ("0.36.2", (0, 36), True),
        ("0.36.1.dev0+g770a0d5ea.d20270101", (0, 36), True),  # the tag, with local changes
        ("0.36.0rc1", (0, 36), False),
        ("0.34.0", (0, 34), False),
        ("0.320.0", (0, 320), False),
        ("1.0.0", (1, 0), False),
        ("0.35.1.dev40+g770a0d5ea", (0, 36), False),
        ("0.35.1rc1.dev40+g770a0d5ea", (0, 36), False),
        ("0.36.0rc2.dev3+g770a0d5ea", (0, 36), False),
        ("0.36.1.dev1+g770a0d5ea", (0, 37), False),
        ("0.1.dev9000+g770a0d5ea", SUPPORTED[-1], False),
        ("0.0.0", SUPPORTED[-1], False),
        (None, SUPPORTED[-1], False),
    ],
)
def test_a_build_is_taken_for_the_release_that_it_leads_to(tmp_path, version, release, is_tested):
    with fake_vllm(tmp_path, version):
        vllm = installed_vllm()
    assert (vllm.version, vllm.release, vllm.is_tested) == (version or "of unknown version", release, is_tested)


@pytest.mark.parametrize(
    ("version", "allowed", "is_refused"), [("0.99.0", False, True), ("0.99.0", "true", False), ("0.36.0", False, False)]
)
def test_an_untested_version_is_named_before_the_arguments_that_it_lacks(tmp_path, version, allowed, is_refused):
    with fake_vllm(tmp_path, version), pytest.raises(DeploymentError) as raised:
        parse(MODEL | {"engine": {"block_size": 32}, "allow_untested_vllm": allowed})
    _, *refusals, unknown = str(raised.value).splitlines()
    assert "engine.block_size: unknown key" in unknown
    assert ["vLLM 0.99.0 is not supported" in line for line in refusals] == [True] * is_refused


def test_a_sound_config_can_be_read_beside_any_vllm(tmp_path):
    """`epd plan` and `epd apply` read a config, and run no vLLM."""
    with fake_vllm(tmp_path, "0.99.0"):
        assert parse(MODEL | {"engine": {"dtype": "half"}}).vllm_version == "0.99.0"


def facets(config):
    whole = [digests.whole(config, ""), digests.api(config, ""), digests.handoff(config, {})]
    shared = [digests.model(config), digests.embeddings(config), digests.kv_values(config, "decode")]
    return {*whole, *shared, *(digests.settings(config, role, {}) for role in ROLES)}


def parsed_with(folder, version):
    with fake_vllm(folder, version):
        return parse(MODEL)


def test_two_versions_of_vllm_share_nothing_but_the_adapters(tmp_path):
    old, new = parsed_with(tmp_path, "0.35.0"), parsed_with(tmp_path, "0.36.0")
    assert not facets(old) & facets(new) and digests.base(old) == digests.base(new)
    assert facets(new.with_software_of(old)) == facets(old) and new.vllm_version == "0.36.0"


def test_builds_of_one_version_for_two_devices_work_together(tmp_path):
    config = parsed_with(tmp_path, "0.36.0+cpu")
    assert facets(config) == facets(parsed_with(tmp_path, "0.36.0"))
    with fake_vllm(tmp_path, "0.36.0+cu130"):
        config.require_same_vllm()


def test_a_config_keeps_its_version_on_a_node_with_another(tmp_path):
    sent = pickle.dumps(parsed_with(tmp_path, "0.35.0").model_copy(update={"start_timeout_s": 1}))
    with fake_vllm(tmp_path, "0.36.0"), pytest.raises(DeploymentError, match=r"has vLLM 0\.36\.0, .* vLLM 0\.35\.0"):
        pickle.loads(sent).require_same_vllm()


def test_a_running_fleet_cannot_lose_the_key_that_its_untested_vllm_needs(tmp_path):
    running = parsed_with(tmp_path, "0.99.0")
    assert parse(MODEL | {"allow_untested_vllm": True}).with_software_of(running).vllm_version == "0.99.0"
    with pytest.raises(DeploymentError, match="allow_untested_vllm"):
        parse(MODEL).with_software_of(running)
