"""What the `epd` command prints about a running application."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_epd.app.driver.connection import DEFAULT_URL
from ray_epd.configs.schema import ROLES


def table(rows: Sequence[Sequence[object]]) -> str:
    """Returns the rows as lines of text, in left-aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def status(found: Mapping[str, Any], url: str | None) -> str:
    """Formats an answer of /epd/status. `url` goes into the command that is suggested for a bottleneck."""
    workers = sorted(found["workers"], key=lambda worker: ROLES.index(worker["role"]))
    head = ("worker", "role", "state", "node", "devices", "busy", "running", "waiting", "KV cache")
    lines = [table([head, *map(_row, workers)]), ""]
    lines += [f"{worker['id']} failed: {worker['error']}" for worker in workers if "error" in worker]
    lines += [
        f"Pool on {c['host']}: {c['bytes_used'] >> 20:,} of {c['bytes_total'] >> 20:,} MiB, {c['leases']} leases"
        for c in found["connectors"]
    ]
    if not (slowest := found["bottleneck"]):
        return "\n".join([*lines, "No stage is holding requests up."])
    lines.append(f"Bottleneck: {slowest['role']}, {slowest['reason']}.")
    if slowest["command"]:
        lines.append(f"  {slowest['command']}{'' if url == DEFAULT_URL else f' --url {url}'}")
    return "\n".join(lines)


def _row(w: Mapping[str, Any]) -> Sequence[object]:
    cache = f"{w['kv_blocks_held'] / w['kv_blocks_total']:.0%}" if w["kv_blocks_total"] > 0 else "-"
    place = (w["host"] or "-", " ".join(w["devices"]) or "-")
    return w["id"], w["role"], w["state"], *place, f"{w['busy']:.0%}", w["running"], w["waiting"], cache
