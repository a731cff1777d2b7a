"""The report of `epd verify`, as docs/verify.md describes it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
import ray

from ray_epd.app.proxy.verify.plan import Skip
from ray_epd.configs import redact
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m

FORMAT = 1  # the report's format version; raise it when a field is removed or changes its meaning


@dataclass
class Result:
    kind: str
    name: str
    ok: bool
    workers: tuple[str, ...]
    prompt_tokens: int | None = None
    distance: float | None = None
    tolerance: float | None = None
    transport: str | None = None
    bytes: int = 0
    gb_per_s: float | None = None
    problem: str | None = None
    advice: str | None = None


def build(
    outcomes: Sequence[Result | Skip],
    members: m.Members,
    described: Mapping[str, m.Description],
    config: Config,
    seconds: float,
) -> dict[str, Any]:
    """Returns the report as JSON-ready data, with secrets hidden. Blocks on a call to Ray."""
    accelerators = {node["NodeID"]: node["Labels"].get("ray.io/accelerator-type") for node in ray.nodes()}

    def worker(w: m.Member) -> dict[str, Any]:
        known: dict[str, Any] = {"id": w.id, "role": w.role, "state": w.state, "node": w.node, "devices": w.devices}
        known |= {"accelerator": accelerators.get(w.node), "kv_tokens": w.kv_tokens, "cache": w.cache}
        return known | (msgspec.structs.asdict(described[w.id]) if w.id in described else {})

    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    report = {
        "format": FORMAT,
        "ok": bool(results) and all(result.ok for result in results),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(seconds, 1),
        "checks": [asdict(result) for result in results],
        "skipped": [asdict(outcome) for outcome in outcomes if isinstance(outcome, Skip)],
        "workers": [worker(w) for w in members.workers],
        "config": config.model_dump(mode="json"),
    }
    addresses = [w.address for w in members.workers if w.address] + [c.address for c in members.connectors]
    secrets = [*config.all_keys(), *(address.token for address in addresses), *redact.secrets_in(dict(os.environ))]
    return redact.redacted(msgspec.json.decode(msgspec.json.encode(report)), secrets)
