import pytest
import yaml

from ray_epd.actors.control import preview
from ray_epd.actors.control.spec import Version
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.platform.tenants import unset_variables
from ray_epd.configs.schema import Config, parse

SECRET = "sk-very-secret"


def config(tenants, **others):
    return parse({"model": "m", "tenants": yaml.safe_load(tenants)} | others)


def test_a_key_is_its_text_or_a_variable(monkeypatch):
    monkeypatch.setenv("SEARCH", "from-a-file\n")
    parsed = config(f"{{search: {{keys: [env:SEARCH, env:NOT_SET]}}, 7: {{keys: {SECRET}}}, gone: {{keys: []}}}}")
    assert parsed.all_keys() == ["from-a-file", SECRET] and [*parsed.tenants] == ["search", "7", "gone"]
    (mistake,) = unset_variables(parsed.tenants)
    assert mistake.startswith("tenants.search.keys: NOT_SET is not set")
    assert Config.restored(parsed.saved()) == parsed


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        ("a: {keys: [env: X]}", "tenants.a.keys: write env:NAME with no space"),
        ("a: {keys: [0123]}", "put it in quotes"),
        (f"a: {{keys: ['{SECRET} ']}}", "white space"),
        ("a: {keys: ['env:']}", "must not be empty"),
        ("a: {weight: 2}", "tenants.a.keys: Field required"),
        ("a: {keys: [k], weight: 0}", "tenants.a.weight"),
        ("a: {keys: [k], tokens_per_minute: 0}", "tenants.a.tokens_per_minute"),
        ("a: {keys: [k], token_per_minute: 5}", "tenants.a.token_per_minute: .*tokens_per_minute"),
        ("a/b: {keys: [k]}", "'a/b' is not a name"),
        (f"{{a: {{keys: [{SECRET}]}}, b: {{keys: [{SECRET}]}}}}", "tenants.b.keys: one of them is also a key of a"),
        ("a: {keys: [the-plain-key]}", "also one of the application's own keys"),
        ("[a]", "tenants: Input should be a valid dictionary"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(tenants, message):
    with pytest.raises(DeploymentError, match=message) as error:
        config(tenants, api={"api_key": "the-plain-key"})
    assert SECRET not in str(error.value)


def version(tenants, **variables):
    return Version.of(config(tenants), "", {"env_vars": variables})


def test_a_variable_that_begins_or_ceases_to_be_a_key_restarts_no_worker():
    with_key, revoked = (version(f"a: {{keys: [{keys}]}}", TEAM_A=SECRET) for keys in ("env:TEAM_A", ""))
    assert not with_key.after(revoked).restarts(revoked)
    assert not (current := revoked.after(with_key)).restarts(with_key)
    assert not version("b: {keys: [k]}", TEAM_A=SECRET).after(current).restarts(current)
    assert version("b: {keys: [k]}", TEAM_A="another").after(current).restarts(current)


def test_no_change_to_tenants_restarts_a_worker_and_only_a_new_variable_replaces_the_proxies():
    none, first = version("{}"), version("a: {keys: [old-key]}")
    written = version(f"{{a: {{keys: [{SECRET}], weight: 2}}, b: {{keys: [b-key], tokens_per_minute: 5}}}}")
    from_a_variable = version("a: {keys: [env:TEAM_A]}", TEAM_A=SECRET)
    for new, keeps_proxies in [(none, False), (written, True), (from_a_variable, False)]:
        assert not new.restarts(first) and (new.api == first.api) == keeps_proxies
        shown = str([preview.differences(first, new), preview.shown_config(new)])
        assert "tenants.a.keys" in shown and not any(key in shown for key in (SECRET, "old-key", "b-key"))
