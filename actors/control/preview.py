"""What an update would change and what it would cost, in words for `epd apply` and the status. Pure."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ray_epd.actors.control.spec import Version
from ray_epd.configs import digests, redact
from ray_epd.configs.schema import ROLES
from ray_epd.connectors import messages as m

NEW_FILES = m.Difference("the model's files", "as they were loaded", "written to since")
COST_OF_NEW_FILES = "If the weights differ, every worker will be replaced, and nothing cached carries over."


def differences(current: Version, new: Version) -> list[m.Difference]:
    before, after = _flat(current), _flat(new)
    changed = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    of_config = [m.Difference(key, _shown(key, before), _shown(key, after)) for key in changed]
    return of_config + list(_environment_differences(current, new))


def _environment_differences(current: Version, new: Version) -> Iterator[m.Difference]:
    """Gives no values, since any environment variable may be a secret."""
    before, after = (dict(_leaves("runtime_env", version.runtime_env)) for version in (current, new))
    for key in sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key)):
        now = "(not set)" if key not in after else "(another value)" if key in before else "(set)"
        yield m.Difference(key, "(set)" if key in before else "(not set)", now)


def shown_config(version: Version) -> dict[str, Any]:
    """The keys that differ from their defaults, with secrets hidden."""
    return redact.redacted(version.config.model_dump(mode="json", exclude_defaults=True), ())


def costs(current: Version, new: Version) -> Iterator[str]:
    restarted = [role for role in new.restarts(current) if current.replicas[role]]
    for role in ROLES:
        have, want = (one.replicas[role] * one.config.parallel_size(role, "data") for one in (current, new))
        if role in restarted:
            yield f"{role}: {_workers(min(have, want))} will be replaced"
        if have != want:
            yield f"{role}: {_workers(abs(want - have))} will {'start' if want > have else 'drain and leave'}"
    if not restarted:
        yield "No engine restarts."
    else:
        yield "A new worker starts before an old one leaves. With no free device, old ones leave first, one by one."
        if current.wanted["prefill"] + current.wanted["decode"] == 1 and "decode" in restarted:
            fate = "wait for the new one" if new.model == current.model else "fail until the new one is ready"
            one = "gang" if current.gang_size("decode") > 1 else "worker"
            yield f"Only one {one} generates: with no free device, requests {fate}."
        elif new.handoff != current.handoff:
            yield "Old and new workers cannot exchange KV, so some requests run unsplit meanwhile."
    if new.api != current.api:
        yield "The proxies will be replaced. The old ones finish their streams."
    yield _pools(current, new)


def _pools(current: Version, new: Version) -> str:
    disk = current.config.disk_cache
    if new.config.transfer.pool_size != current.config.transfer.pool_size or new.config.disk_cache != disk:
        return "Each node's pool will be replaced by an empty one." + (" Files on disk stay." if disk else "")
    if new.base != current.base:
        return "LoRAs loaded at run time do not carry over, nor does what the pools hold for other weights."
    if digests.embeddings(new.config) != digests.embeddings(current.config):
        return "Cached embeddings, and prefixes that hold media, do not carry over."
    if new.choice is None:
        return "The pools will be emptied if the transport changes."
    if any(digests.kv_values(new.config, role) != digests.kv_values(current.config, role) for role in ROLES[1:]):
        return "The pools keep their embeddings. Cached prefixes do not carry over."
    return "The pools keep what they hold."


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"


def _flat(version: Version) -> dict[str, Any]:
    config = version.config
    counts = {f"{role}.replicas": count for role, count in version.replicas.items()}
    software = {"the version of vLLM": config.vllm_version, "the release of ray-epd": config.release}
    return dict(_leaves("", config.model_dump(mode="json"))) | counts | software


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield path.removeprefix("."), value
        return
    for key, inner in value.items():
        yield from _leaves(f"{path}.{key}", inner)


def _shown(key: str, values: Mapping[str, Any]) -> str:
    if (value := values.get(key)) is None:
        return "(not set)"
    value = redact.redacted({key: value}, ())[key]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
