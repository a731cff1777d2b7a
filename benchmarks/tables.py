"""Draws the docs' tables from the saved runs. `make bench` ends with it; `python -m benchmarks.tables` does only this.

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function here that yields its rows.
"""

import json
import re
import subprocess
from pathlib import Path
from statistics import fmean, median

from benchmarks.results import FOLDER, load

HERE = Path(__file__).parent
_PAGE_NAMES = (
    "benchmarks",
    "simulator",
    "sizing",
    "autoscale",
    "batch",
    "emulator",
    "sessions",
    "disk-cache",
    "expert-parallelism",
    "gateway",
)
PAGES = [HERE.parent / "README.md", *(HERE.parent / "docs" / f"{name}.md" for name in _PAGE_NAMES)]
_BLOCK = re.compile(r"(<!-- (?!end)(\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def redrawn(page):
    def table(block):
        head, *rows = ([_cell(value) for value in row] for row in globals()[block[2]]())
        lines = ["| " + " | ".join(row) + " |\n" for row in (head, *rows)]
        return "".join([block[1], lines[0], "|---" * len(head) + "|\n", *lines[1:], block[3]])

    return _BLOCK.sub(table, page.read_text())


def redraw(plot=False):
    for page in PAGES:
        page.write_text(redrawn(page))
    if plot:
        from benchmarks.stacks import tools

        command = [tools() / "python", HERE / "plot.py", HERE.parent / "docs" / "sustained.svg"]
        subprocess.run(command, input=json.dumps(load("sustained")), text=True, check=True)


def _cell(value):
    """A list is given in full, and a `spread` by its median."""
    if isinstance(value, dict):
        return _cell(value["median"])
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):,g}"
    return f"{value:,}" if isinstance(value, int) else value


def _range(spread):
    return f"{_cell(spread)} ({_cell(spread['min'])} to {_cell(spread['max'])})"


def headlines():
    """For the README. Each row links to the page that has its method."""
    yield "Measure", "ray-epd, against plain vLLM unless stated", "Run on"
    ours, plain = (run["rate"] for run in load("emulated-conversation_trace")["runs"])
    emulated = "[emulated H100s](docs/emulator.md#comparing-with-plain-replicas)"
    yield "Goodput on long conversations", f"over {ours / plain:.2f} times", emulated

    cpu = "[two CPU cores](docs/benchmarks.md)"
    goodputs = {name: stack["goodput"] or 0 for name, stack in load("sustained").items()}
    ours, best = goodputs.pop("ray-epd"), max(goodputs.values())
    yield "Goodput on text and images, with no ITL over 0.5 s", f"{ours:g} against {best:g} requests a second", cpu

    burst = load("saturated")
    ours, plain = (median(run["first_token_s"]["p50"] for run in burst[stack]) for stack in ("ray-epd", "vllm"))
    yield "Median TTFT in a burst, with an ITL target of 1 s", f"{ours:.1f} s against {plain:.1f} s", cpu
    yield "Throughput in that burst", f"{_range(burst['ratio'])} times", cpu

    behind, without = (load(name)["paced"]["cpu_us"]["ratio"]["median"] for name in ("relay-haproxy", "relay"))
    yield "CPU time to relay a token", f"{behind:.1f} times behind HAProxy, {without:.1f} without", cpu

    share = fmean(case["free"]["device_time"] for case in load("autoscale") if case["swing"] >= 3)
    simulated = "[the simulator](docs/autoscale.md#what-it-saves)"
    yield (
        "Device time with `autoscale`, if the load swings threefold or more",
        f"{share:.2f} of a fixed fleet's",
        simulated,
    )


def machines():
    kinds = {}
    for path in sorted(FOLDER.glob("*.json")):
        kinds.setdefault(json.loads(path.read_text())["machine"].get("bf16", False), []).append(f"`{path.stem}`")
    yield "Machine", "The model's dtype", "Saved runs"
    yield "A, with AVX-512 BF16", "bfloat16", kinds.get(True, "")
    yield "B, without it", "float32", kinds.get(False, "")


def saturated():
    figures = load("saturated")

    def row(name, pick):
        return name, *([pick(run) for run in figures[stack]] for stack in ("ray-epd", "vllm"))

    yield "Each round", "ray-epd", "One vLLM server"
    yield row("Tokens a second", lambda run: run["tokens_per_s"])
    yield "The ratio of those", _range(figures["ratio"]), ""
    yield row("Median TTFT, s", lambda run: run["first_token_s"]["p50"])
    yield row("p99 ITL, s", lambda run: run["gap_s"]["p99"])


def text():
    yield "Prompt", "vLLM's TTFT, s", "Ours over theirs", "vLLM's ITL, s", "Ours over theirs"
    for name, times in zip(("a few words", "200 words"), load("text").values(), strict=True):
        first, gap = times["first_token_s"], times["gap_s"]
        yield name, first["vllm"], _range(first["ratio"]), gap["vllm"], _range(gap["ratio"])


def urgent():
    figures = load("urgent")
    yield "Seconds", "Each urgent image waits", "The others wait", "One item takes"
    yield "", figures["urgent_waits_s"], figures["flood_waits_s"], _range(figures["one_item_s"])


def sustained():
    yield "Stack", "Requests a second", "Within targets", "Median TTFT, s", "p99 ITL, s", "Goodput"
    for name, stack in load("sustained").items():
        for number, run in enumerate(stack["runs"]):
            goodput = stack["goodput"] or f"below {stack['runs'][0]['rate']:g}"
            times = run["first_token_s"]["p50"], run["gap_s"]["p99"]
            within = f"{run['within_targets']} of {run['requests']}"
            yield "" if number else name, run["rate"], within, *times, "" if number else goodput


def relay():
    modes = load("relay-haproxy"), load("relay")

    def row(name, pick):
        return name, *map(pick, modes)

    def beside(figure):
        return f"{_cell(figure['ray-epd'])} / {_cell(figure['vllm'])}"

    def ratio(figure):
        return f"{beside(figure)} = **{_cell(figure['ratio'])}**"

    yield "ray-epd / vLLM", "HAProxy", "Serve's HTTP proxy"
    for case, name in (("paced", "64 streams, 15 ms a step"), ("few", "64 streams"), ("many", "1,000 streams")):
        yield row(f"{name}: tokens a second", lambda mode, case=case: ratio(mode[case]["tokens_per_s"]))
        yield row("CPU for a token, µs", lambda mode, case=case: ratio(mode[case]["cpu_us"]))
        yield row("tokens in a chunk", lambda mode, case=case: beside(mode[case]["tokens_per_chunk"]))
    yield row("TTFT, ms", lambda mode: beside(mode["first_token_ms"]))
    yield row("added, ms", lambda mode: mode["first_token_ms"]["added"])


def relay_by_process():
    modes = load("relay-haproxy"), load("relay")
    yield "Processes", "µs a token, HAProxy", "µs a token, Serve's HTTP proxy", "µs a token, vLLM", "Idle, % of a core"
    for kind in ("engines", "workers", "proxy", "fleet", "ingress", "rest of Ray"):
        with_haproxy, without = (mode["paced"][f"cpu_us {kind}"] for mode in modes)
        theirs = with_haproxy["vllm"]["median"] or ""
        yield kind, with_haproxy["ray-epd"], without["ray-epd"], theirs, modes[0]["idle"][kind]


def images():
    sizes = load("images-haproxy")
    yield "ray-epd / vLLM", *sizes
    for name, key in (
        ("Images a second", "images_per_s"),
        ("CPU of the proxy or API server for an image, ms", "proxy_cpu_ms"),
        ("CPU of all processes, ms", "cpu_ms"),
    ):
        each = [size[key] for size in sizes.values()]
        yield name, *(f"{_cell(f['ray-epd'])} / {_cell(f['vllm'])} = **{_cell(f['ratio'])}**" for f in each)
    for name, key in (("A stream beside them: p99 ITL, ms", "p99"), ("longest ITL, ms", "max")):
        gaps = [size["gap_ms"] for size in sizes.values()]
        yield name, *(f"{_cell(gap['ray-epd'][key])} / {_cell(gap['vllm'][key])}" for gap in gaps)


def media():
    figures = load("media-haproxy")
    turns, peaks = figures["screenshots"], figures["video"]["peak_mb"]
    yield "Measure", "ray-epd", "vLLM", "Ratio"
    yield "Ten turns: CPU of all processes, s", turns["ray-epd"], turns["vllm"], f"**{_range(turns['ratio'])}**"
    for frames in peaks["vllm"]:
        yield (
            f"The video, {int(frames):,} frames: added memory, MB",
            peaks["ray-epd"][frames],
            peaks["vllm"][frames],
            "",
        )


def video_emulated():
    figures = load("video_emulated")
    *_, one = figures["runs"]
    yield "Encoders", "TTFT, s", "Against one encoder", "Encoding, s", "Against one encoder"
    for run in figures["runs"]:
        ttft, encoding = (f"{run[key] / one[key]:.2f}" for key in ("ttft_s", "encoding_s"))
        yield run["encoders"], run["ttft_s"], f"**{ttft}**", run["encoding_s"], encoding


def image_behind_video():
    figures = load("video_emulated")
    *_, one = figures["runs"]
    yield (
        "One segment takes, s",
        *(f"The image's longest wait with `split: {name}`" for name in figures["image_wait_s"]),
    )
    yield one["encoding_s"] / one["segments"], *figures["image_wait_s"].values()


def replay():
    figures = load("replay")
    yield "Cache", "Tokens that hit", "With vLLM's rule and LRU"
    full = figures["full_attention"]
    yield (
        f"full attention; the busiest worker computes {full['busiest_over_mean']:.3f} of the mean",
        f"{full['hit_rate']:.1%}",
        "",
    )
    for size, rates in figures["hybrid"].items():
        yield f"hybrid, {size} GiB", f"{rates['ours']:.1%}", f"{rates['lru']:.1%}"


def fidelity():
    yield "Stack", "Load", "Tokens a second, simulated / real", "Median TTFT, s"
    for run in load("fidelity"):
        pairs = (run["tokens_per_s"], run["first_token_s"])
        yield run["stack"], run["load"], *(f"{_cell(a)} / {_cell(b)} ({a / b - 1:+.0%})" for a, b in pairs)


def goodput():
    cases = {
        f"{name}, {devices}": load(f"goodput-{trace}_trace-{devices}")
        for name, trace in (("Images", "image"), ("Conversations", "conversation"))
        for devices in (8, 64)
        if (FOLDER / f"goodput-{trace}_trace-{devices}.json").exists()
    }
    rates = [case["simulated requests a second"] for case in cases.values()]
    yield "Requests a second, simulated", *cases
    yield "Requests in a run", *(case["requests"] for case in cases.values())
    yield "The replicas' chunk", *(case["chunk"] for case in cases.values())
    yield "The split's encoders, prefill, decode", *(case["ratio"] for case in cases.values())
    for stack in rates[0]:
        yield stack.capitalize(), *(each.get(stack, "") for each in rates)
    for other in ("plain", "fixed split"):
        yield f"Ours over {other}", *(each["ours"] / each[other] for each in rates)


def estimates():
    yield "Rows", "Their number", "TPOT, mean error", "median", "TTFT, mean error", "median"
    for name, group in load("estimates").items():
        errors = (
            f"{group[key][kind]:.0%}" for key in ("token_gap_ms", "first_token_ms") for kind in ("mean", "median")
        )
        yield name, group["rows"], *errors


def image_estimates():
    figures = load("image_estimates")
    yield "Requests a second", "Fleet", "Images", "Published", "Predicted", "Error"
    for row in figures["rows"]:
        kind = "Goodput" if row["metric"] == "goodput_req_s" else row["load"].capitalize()
        error = "" if row["value"].startswith(">") else f"{row['predicted'] / float(row['value']) - 1:+.0%}"
        yield f"{row['source']}: {kind}", row["fleet"], row["images"], row["value"], row["predicted"], error
    yield "Mean", "", "", "", "", f"**{figures['mean_error']:.0%}**"


def profiled():
    yield "Simulated / real", "Mean TTFT, ms", "TPOT, ms", "Tokens a second", "Within targets"
    for name, pairs in load("profiled").items():
        yield name, *(f"{_cell(a)} / {_cell(b)} ({a / b - 1:+.0%})" for a, b in pairs.values())


def sizing_times():
    figures = load("sizing")
    yield "Command", "Seconds"
    yield "`epd simulate`", figures["fixed"]["seconds"]
    yield "`epd plan`, for the fewest devices", figures["fewest_seconds"]


def autoscale():
    def outcome(run):
        return f"{run['device_time']:.2f} ({run['within']:.1%})"

    yield "Workers", "Load", "Swing", "Fixed fleet (within targets)", "Autoscaled", "With its cap", "In hindsight"
    for case in sorted(load("autoscale"), key=lambda case: (-case["swing"], -sum(case["allocation"]))):
        yield (
            f"{case['model']}, {case['device']}",
            (case["curve"] if case["swing"] > 1 else "flat") + ", bursts" * bool(case["bursts"]),
            case["swing"],
            f"{sum(case['allocation'])} ({case['fixed_within']:.1%})",
            outcome(case["free"]),
            outcome(case["capped"]),
            f"{case['hindsight']:.2f}",
        )


def autoscaled_trace():
    figures = load("sizing")
    yield "Fleet", "Within targets", "Device time"
    for name, run in (("The planner's, fixed", figures["fixed"]), ("Autoscaled from it", figures["autoscale"])):
        yield name, f"{run['within_targets']:.1%}", f"{run['device_seconds'] / figures['fixed']['device_seconds']:.2f}"


def emulated():
    yield (
        "Load, slowdown",
        "Stack",
        "Requests a second",
        "Within targets, emulated / simulated",
        "Late TTFT, long ITL",
        "Median TTFT, s, emulated / simulated",
        "Host load",
    )
    for path in sorted(FOLDER.glob("emulated-*.json")):
        figures, (name, haproxy, _) = load(path.stem), path.stem.removeprefix("emulated-").partition("-haproxy")
        for run in figures["runs"]:
            ttft, simulated = run["median_ttft_s"], run["simulated"]
            yield (
                f"`{name}`, {figures['slowdown']:g}" + ", HAProxy" * bool(haproxy),
                f"{run['stack']}, {'chunk' if run['stack'] == 'plain' else 'ratio'} {_cell(run['setting'])}",
                run["rate"],
                f"**{run['within_targets']:.1%}** / {simulated['within_targets']:.1%}",
                f"{run['late_ttft']:.1%}, {run['long_itl']:.1%}",
                f"{ttft:.2f} / {simulated['median_ttft_s']:.2f} ({simulated['median_ttft_s'] / ttft - 1:+.0%})",
                f"{run['host_load']:.0%}" + ", rejected" * run["rejected"],
            )


def host_time():
    yield "ray-epd / plain, emulated", "The loop, ms a step", "All threads", "Tokens a second", "Host load"
    runs = load("host_time")
    for ours, plain in zip(runs[::2], runs[1::2], strict=True):
        pairs = [(ours[key]["median"], plain[key]["median"]) for key in ("loop_ms", "process_ms", "tokens_per_s")]
        yield (
            f"{ours['streams']} streams" + f", {ours['chunk']} tokens a chunk" * (ours["chunk"] > 1),
            *(f"{_cell(a)} / {_cell(b)} = **{a / b:.2f}**" for a, b in pairs),
            f"{ours['host_load']['median']:.0%} / {plain['host_load']['median']:.0%}",
        )


def agent_ratios():
    yield "Sessions", "Unsplit: within targets, hits", *(f"{n} prefill, {4 - n} decode" for n in (1, 2, 3))
    runs, keys = load("agents")["ratios"], ("within_targets", "hits")
    for sessions in sorted({run["sessions"] for run in runs}):
        unsplit, *splits = (run for run in runs if run["sessions"] == sessions)
        ratios = (", ".join(f"{run[key] / unsplit[key]:.2f}" for key in keys) for run in splits)
        yield sessions, ", ".join(f"{unsplit[key]:.1%}" for key in keys), *ratios


def agent_capacity():
    figures = load("agents")
    yield "Stack", "Sessions", "Against plain", "Within targets", "Hits", "TTFT, s: median, p99"
    plain, ours = figures["plain"], sorted(figures["ours"].items(), key=lambda item: item[1]["sessions"])
    for name, run in ((f"plain, chunk {plain['chunk']}", plain), *((f"ray-epd, {name}", run) for name, run in ours)):
        shares = (f"{run[key]:.1%}" for key in ("within_targets", "hits"))
        times = [run["median_ttft_s"], run["p99_ttft_s"]]
        yield name, run["sessions"], f"**{run['sessions'] / plain['sessions']:.2f}**", *shares, times


def agents_emulated():
    yield "Emulated / simulated", "Within targets", "Hits", "Median TTFT, s", "Host load"
    for run in load("agents_emulated"):
        real, simulated, forms = run["emulated"], run["simulated"], (".1%", ".1%", ".2f")
        cells = (
            f"{real[key]:{form}} / {simulated[key]:{form}} ({real[key] / simulated[key] - 1:+.0%})"
            for key, form in zip(simulated, forms, strict=True)
        )
        yield run["stack"], *cells, f"{real['host_load']:.0%}"


def disk_hits():
    yield "Trace", "Model", "Tokens that hit", "In a cache that never evicts", "Ratio"
    for run in load("disk_hits"):
        hits, most = run["hits"], run["unbounded"]
        yield f"`{run['trace']}`", run["model"], f"{hits:.1%}", f"{most:.1%}", f"**{hits / most:.2f}**"


def disk():
    figures, writes = load("disk"), load("disk_writes")
    yield "Measure", "Figure"
    speeds = f"{_cell(figures['hit_gb_per_s'])} / {_cell(figures['sequential_gb_per_s'])} GB/s"
    yield "A hit against the sequential speed", f"{speeds}; ratio **{_range(figures['ratio'])}**"
    yield "Writing", f"{figures['write_gb_per_s']} GB/s"
    rate = f"{_cell(writes['on']['written_mb_per_s'])} MB/s"
    for name, key in (("Mean", "mean_itl_ms"), ("p99", "p99_itl_ms")):
        on, off = (writes[side][key]["median"] for side in ("on", "off"))
        yield f"{name} ITL while writing {rate}, and with no disk", f"{on} / {off} ms = **{on / off:.2f}**"
    yield "The index of a million entries, after a restart", f"**{figures['index_s']} s**, {figures['index_mib']} MiB"


def gateway():
    names = {
        "gateway_cpu_us": "The gateway's CPU time for a token, µs",
        "ingress_cpu_us": "The ingress's CPU time for a token, µs",
        "token_delay_ms": "A token's delay, ms",
        "request_ms": "A request of one token, ms",
    }
    runs = load("gateway-haproxy"), load("gateway")
    yield "Direct / through the gateway", "HAProxy", "Serve's HTTP proxy"
    for key, name in names.items():
        yield name, *(f"{_cell(run[key]['direct'])} / {_cell(run[key]['relayed'])}" for run in runs)
    yield "The machine's load average, on two cores", *(run["load_average"] for run in runs)


def batch_client():
    yield "Client", "Requests", "A second", "Peak memory, MiB"
    for name, runs in load("batch_client").items():
        yield from ((f"`{name}`", *run.values()) for run in runs)


def gangs():
    def cell(found):
        if not (found and found["goodput"]):
            return "none" if found else ""
        size = f"{found['goodput']:,.0f} or more" if found.get("at_least") else f"{found['goodput']:g}"
        return f"{size}, {found['hits']:.0%}"

    yield "Load", "Plain vLLM", "vLLM's balancing", "Ours", "Ours / vLLM's balancing"
    for name, stacks in load("gangs").items():
        theirs, ours = stacks["vllm's balancing"], stacks["ours"]
        ratio = f"**{ours['goodput'] / theirs['goodput']:.2f}**" if theirs["goodput"] else ""
        yield name.capitalize(), cell(stacks.get("plain")), cell(theirs), cell(ours), ratio


def gangs_emulated():
    shown = {"within_targets": "{:.1%}", "median_ttft_s": "{:.3f}", "mean_itl_s": "{:.4f}"}
    yield "Requests a second", "Within targets", "Median TTFT, s", "Median TPOT, s"
    for run in load("gangs_emulated")["runs"]:
        sides = run, run["simulated"]
        yield run["rate"], *(" / ".join(form.format(side[key]) for side in sides) for key, form in shown.items())


def batch():
    figures = load("batch")
    alone, saturated, others = figures["batch_tokens_per_s"], figures["saturated_tokens_per_s"], figures["interactive"]
    yield "With real engines", "Figure"
    yield "The job alone against all at once, tokens a second", f"{alone} / {saturated} = **{alone / saturated:.2f}**"
    yield "Interactive requests beside it, within targets", f"{others['within_targets']} of {others['requests']}"
    yield "The job meanwhile, tokens a second", figures["batch_beside_tokens_per_s"]


if __name__ == "__main__":
    redraw(plot=True)
