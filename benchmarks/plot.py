"""Draws the figures of `sustained`, read from standard input, into the named file. It runs in the peers' venv."""

import json
import sys
from statistics import median

from matplotlib import pyplot, ticker

PANELS = {
    "Requests within targets (%)": lambda run: 100 * run["within_targets"] / run["requests"],
    "ITL, p99 (s)": lambda run: run["gap_s"]["p99"],
    "TTFT, median (s)": lambda run: run["first_token_s"]["p50"],
}

stacks = json.load(sys.stdin)
pyplot.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
figure, panels = pyplot.subplots(1, len(PANELS), figsize=(10, 3.3), layout="constrained")
for panel, (title, value) in zip(panels, PANELS.items(), strict=True):
    for name, stack in stacks.items():
        runs = [run for run in stack["runs"] if run["failed"] < run["requests"]]
        values = {rate: [value(r) for r in runs if r["rate"] == rate] for rate in sorted({r["rate"] for r in runs})}
        rates, repeats = list(values), values.values()
        (line,) = panel.plot(rates, list(map(median, repeats)), "o-", label=name, lw=3 if name == "ray-epd" else 1.3)
        panel.vlines(rates, list(map(min, repeats)), list(map(max, repeats)), line.get_color())
    offered = sorted({run["rate"] for stack in stacks.values() for run in stack["runs"]})
    panel.set(title=title, xlabel="offered requests a second", xscale="log", xticks=offered)
    if title.endswith("(s)"):
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        panel.set_ylim(0, 105)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_locator=ticker.NullLocator())
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(stacks), frameon=False)
figure.savefig(sys.argv[1], metadata={"Date": None})
