"""What `epd simulate` and `epd plan` print."""

from collections.abc import Iterator, Sequence
from math import isnan
from textwrap import fill
from typing import Any

from ray_epd.actors.autoscale.policy import GOOD_SHARE
from ray_epd.app.planner import inputs
from ray_epd.app.planner.allocations import Allocation
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.search import SPLIT_MUST_GAIN, Rated, Recommendation
from ray_epd.app.planner.simulator.prediction import Prediction
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.planner.sources import SpeedSource
from ray_epd.app.proxy.observe.percentiles import Percentiles
from ray_epd.configs.plain_text import table
from ray_epd.configs.schema import Config, parse

_WIDTH, _BAR = 110, 50
_STATISTICS = ("mean", "p50", "p90", "p99")
_RESIZES_SHOWN = 12


def as_json(
    found: Prediction, fleet: SimulationConfig, source: SpeedSource, config: Config, load: OfferedLoad
) -> dict[str, Any]:
    def in_ms(times: Percentiles) -> dict[str, float | None]:
        return {name: None if isnan(s := getattr(times, name)) else round(1000 * s, 2) for name in _STATISTICS}

    first_token, model = fleet.targets.first_token, source.model_figures(config, load)
    return {
        "load": inputs.load_figures(load),
        "model": model and model._asdict(),
        "source": source.name,
        "accuracy": source.notes(config, load),
        "likely": {name: [float(f"{x:.3g}") for x in ends] for name, ends in _likely(found, source, load).items()},
        "targets": {"first_token_ms": first_token and 1000 * first_token, "token_gap_ms": round(1000 * fleet.gap, 2)},
        "requests": found.requests,
        "answered": found.answered,
        "within_targets": found.within_targets,
        "first_token_ms": in_ms(found.first_token),
        "token_gap_ms": in_ms(found.gap),
        "longest_gap_ms": in_ms(found.longest_gap),
        "seconds": round(found.seconds, 2),
        "tokens_per_s": round(found.tokens_per_s, 1),
        "cached_share": round(found.cached_share, 3),
        "disk_bytes_written": found.disk_bytes_written,
        "utilisation": {role: round(share, 3) for role, share in found.utilisation.items()},
        "busy": {role: round(share, 3) for role, share in found.busy.items()},
        "bottleneck": max(found.utilisation, key=found.utilisation.__getitem__),
        "device_seconds": round(found.device_seconds, 1),
        "most_devices": found.most_devices,
        "autoscale": [resize._asdict() for resize in found.resizes],
    }


def simulation(
    found: Prediction, fleet: SimulationConfig, source: SpeedSource, config: Config, load: OfferedLoad
) -> Iterator[str]:
    figures, first_token = as_json(found, fleet, source, config, load), fleet.targets.first_token
    yield f"{found.within_targets:.1%} of {found.requests:,} requests are within targets, over {_time(found.seconds)}."
    first = _time(first_token) if first_token else "what follows from its size"
    yield f"  {found.late_first_tokens:,} miss the TTFT target, which is {first}"
    yield f"  {found.long_gaps:,} miss the ITL target, which is {_time(fleet.gap)}"
    if refused := found.requests - found.answered:
        longest = fleet.kind("decode").sequence
        yield f"  {refused:,} are refused: `max_model_len` and the KV cache allow {longest:,} tokens"
    times = {"TTFT": found.first_token, "ITL": found.gap, "A request's longest ITL": found.longest_gap}
    yield ""
    latencies = [(name, *(_time(getattr(t, s)) for s in _STATISTICS)) for name, t in times.items()]
    yield table([("", *_STATISTICS), *latencies], right_from=1)
    yield ""
    rows = [(name, f"{share:.0%}", f"{found.busy[name]:.0%}") for name, share in found.utilisation.items()]
    yield table([("", "Capacity used", "Time busy"), *rows], right_from=1)
    yield ""
    yield f"Bottleneck:  {figures['bottleneck']}"
    yield f"Answers:     {found.tokens_per_s:,.1f} tokens a second; {found.cached_share:.0%} of the prompts were cached"
    if disk := fleet.disk:
        written, speed = found.disk_bytes_written / 2**30, disk.read_bytes_per_s / 1e9
        yield f"Disk:        {written:,.1f} GiB written; it is taken to read {speed:g} GB/s (--disk-speed)"
    yield f"Device time: {found.device_seconds / 3600:,.2f} hours, on up to {found.most_devices:g} at a time"
    if likely := _likely(found, source, load):
        ttft, itl = (" to ".join(_time(ms / 1000) for ms in ends) for ends in likely.values())
        yield f"Likely:      a mean TTFT of {ttft}, and a mean ITL of {itl}"
    if fleet.elasticity:
        yield f"Autoscale:   a start takes {_time(fleet.elasticity.start_s)}; decisions: {len(found.resizes)}"
        for at, replicas, reason in found.resizes[:_RESIZES_SHOWN]:
            yield f"  at {_time(at)}, {', '.join(f'{count} {role}' for role, count in replicas.items())}: {reason}"
        if len(found.resizes) > _RESIZES_SHOWN:
            yield "  --json lists the rest"
    yield from _provenance(source, config, load)


def _likely(found: Prediction, source: SpeedSource, load: OfferedLoad) -> dict[str, list[float]]:
    """Returns the likely ranges of the real mean TTFT and ITL in ms, from the errors measured on GPUs."""
    if not (ranges := source.ranges(load)) or isnan(found.gap.mean):
        return {}
    means = {"first_token_ms": (found.first_token.mean, ranges.ttft), "token_gap_ms": (found.gap.mean, ranges.itl)}
    return {name: [1000 * mean * factor for factor in factors] for name, (mean, factors) in means.items()}


def recommendation(found: Recommendation, source: SpeedSource, load: OfferedLoad) -> Iterator[str]:
    best, config = found.ranking[0], parse(found.args)
    first_token, gap = (_time(seconds) for _, seconds in config.targets)
    yield f"Goodput: requests a second, {GOOD_SHARE:.0%} with a TTFT within {first_token} and no ITL over {gap}."
    if found.derived:
        yield f"The config sets no {' and no '.join(found.derived)}, so that follows from its workers' speeds."
    yield ""
    rows = [
        (str(place), _words(rated.allocation), str(rated.devices), f"{rated.goodput:.3g}", _share(rated.within_targets))
        for place, rated in enumerate(found.ranking, 1)
    ]
    columns = 4 if best.within_targets is None else 5
    head = ("", "Workers", "Devices", "Goodput", "Your load, within targets")
    yield table([row[:columns] for row in (head, *rows)], right_from=2)
    yield ""
    yield from _plot(found.curve)
    yield ""
    yield f"Best: {_words(best.allocation)}, on {best.devices} {source.device}{_proxies(config)}."
    if ranges := source.ranges(load):
        low, high = (best.goodput * factor for factor in ranges.throughput)
        yield f"Its real goodput is likely between {low:.3g} and {high:.3g}."
    yield from _verdict(best, found.ranking)
    for key, value in found.adjusted.items():
        yield f"`{key}` is now {value}." if isinstance(value, str) else f"To fit, `{key}` is now {value:,.10g}."
    if best.within_targets is None and not load.at_once and load.rate > best.goodput:
        yield f"The load has more, {load.rate:.3g} a second. Leave out --devices to find how many it needs."
    yield from _provenance(source, config, load)


def _verdict(best: Rated, ranking: Sequence[Rated]) -> Iterator[str]:
    plain = max((rated.goodput for rated in ranking if rated.allocation.is_plain), default=0.0)
    if best.allocation.is_plain:
        yield "Splitting does not pay for this load: plain replicas do at least as well."
    elif plain * SPLIT_MUST_GAIN > best.goodput or not plain:
        yield "Splitting pays: no plain replicas meet the targets on these devices."
    else:
        yield f"Splitting pays: its goodput is {best.goodput / plain:.2f} times that of the best plain replicas."


def _plot(curve: Sequence[Rated]) -> Iterator[str]:
    yield "Devices  Goodput"
    for point in curve:
        bar = "#" * max(1, round(_BAR * point.goodput / max(other.goodput for other in curve)))
        yield f"{point.devices:>7}  {bar} {point.goodput:.3g}"


def _provenance(source: SpeedSource, config: Config, load: OfferedLoad) -> Iterator[str]:
    notes = [f"Simulated, with speeds from {source.name}."]
    if source.ranges(load):
        notes.append("Four in five measurements on GPUs lay within what is called likely here.")
    yield ""
    yield fill(" ".join([*notes, *source.notes(config, load)]), _WIDTH, break_on_hyphens=False)


def _words(allocation: Allocation) -> str:
    def layout(tensor: int | None, gang: int) -> str:
        return f" (DP {gang}, EP)" if gang else f" (TP {tensor})" if (tensor or 1) > 1 else ""

    layouts = {
        "prefill": layout(allocation.prefill_tensor, allocation.prefill_gang),
        "decode": layout(allocation.decode_tensor, allocation.decode_gang),
    }
    names = {
        "encoder": f"encoder (on {allocation.shares:g} of {allocation.host}'s device)"
        if allocation.shares
        else "encoder"
    }
    names |= {"decode": "plain"} if allocation.is_plain else {}
    return ", ".join(
        f"{count} {names.get(role, role)}{layouts.get(role, '')}"
        for role, count in allocation.replicas.items()
        if count
    )


def _proxies(config: Config) -> str:
    return f", with {config.proxy.replicas} proxy replicas" if config.proxy.replicas > 1 else ""


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _time(seconds: float) -> str:
    if isnan(seconds):
        return "-"
    if seconds >= 120:
        return f"{seconds / 60:,.0f} min"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
