"""Simulates the saved runs of `saturated` and `sustained`, and gives predicted beside real figures.

The speeds are those that `saturated` has measured on the lone vLLM server. Nothing is fitted to the runs themselves.
"""

from benchmarks import lone_speeds, results, saturated, sustained
from benchmarks.figures import spread
from benchmarks.stacks import CORES
from ray_epd.app.planner.simulator.simulation_config import Machine, Proxies, SimulationConfig, Workers
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.configs.schema import ROLES, TargetsConfig
from ray_epd.connectors.messages import Speeds

TOKEN_BYTES = 23040  # of SmolVLM's KV, at 16 bits
FRAMING = 3  # tokens around an image's embeddings


def run():
    burst, steady, figures = results.load("saturated"), results.load("sustained"), []
    lone, load, slower = burst["lone"], saturated.LOAD, burst["lone_on_one_core"]["speeds"]
    lone["machine"] = Machine(CORES, *(slower[part] / lone["speeds"][part] for part in ("embedding", "step")))
    lengths = [lone["text_tokens"] + (lone_speeds.EMBEDDINGS + FRAMING) * (n % 2 == 0) for n in range(load.requests)]
    derived = TargetsConfig(token_gap=load.gap_s)
    for stack, name in (("ray-epd", "ray-epd"), ("vllm", "one vLLM server")):
        figures.append(_compare(name, "at once", lone, derived, [(0, tokens) for tokens in lengths], burst[stack]))
        given = TargetsConfig(first_token=sustained.LOAD.first_token_s, token_gap=sustained.LOAD.gap_s)
        for real in steady[name]["runs"]:
            figures.append(_compare(name, f"{real['rate']:g} a second", lone, given, real["arrivals"], [real]))
    return figures


def _compare(stack, load, lone, targets, sent, runs):
    """`sent` has each request's time and the tokens of its prompt. Of several real runs, the median counts."""
    image, answer = lone_speeds.EMBEDDINGS, saturated.LOAD.tokens
    arrivals = [
        Arrival(at, tokens - image, answer, (image,)) if tokens > image else Arrival(at, tokens, answer)
        for at, tokens in sent
    ]
    predicted = simulate(_fleet(stack, lone, targets), arrivals)
    return {
        "stack": stack,
        "load": load,
        "tokens_per_s": (round(predicted.tokens_per_s, 1), spread(run["tokens_per_s"] for run in runs)["median"]),
        "first_token_s": (
            round(predicted.first_token.p50, 3),
            spread(r["first_token_s"]["p50"] for r in runs)["median"],
        ),
    }


def _fleet(stack, lone, targets):
    speeds, streams = Speeds(**lone["speeds"]), {"encoder": 1, "prefill": 128, "decode": 128}  # as on a CPU
    roles = {role: Workers(1, speeds, batch_tokens=2048, streams=streams[role]) for role in ROLES}
    return SimulationConfig(
        roles if stack == "ray-epd" else {"decode": roles["decode"]},
        targets,
        "auto" if stack == "ray-epd" else "plain",
        token_bytes=TOKEN_BYTES,
        proxies=Proxies(request=lone["request"]),
        machine=lone["machine"],
    )
