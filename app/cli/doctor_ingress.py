"""The part of `epd doctor` that checks the HTTP ingress, which is Serve's own HTTP proxy or HAProxy."""

import json
import os
from collections.abc import Iterator, Mapping

from ray_epd.app.cli.findings import OK, WARNING, Finding, python
from ray_epd.configs import haproxy
from ray_epd.configs.file import ServeFile
from ray_epd.configs.schema import Device

_LARGE_FLEET_DEVICES = 4  # from this many decode devices on, one Python process can hardly relay all tokens
_RISK_IF_UNSET = {
    haproxy.BINARY: "HAProxy may not notice that a client has left, whose answer is then generated to its end",
    haproxy.HARD_STOP: "HAProxy cuts the streams that still run 120 s after a proxy replica has come or gone",
    haproxy.RETRIES: "after an update that replaces several proxies, a connection that was idle may get a 500",
}
_VARIABLE_NAMES = (haproxy.SWITCH, haproxy.CONNECTIONS, *_RISK_IF_UNSET)
_READ_VARIABLES = f"""import json, os, ray
ray.init(log_to_driver=False)
read = ray.remote(num_cpus=0)(lambda: {{name: os.environ[name] for name in {_VARIABLE_NAMES} if name in os.environ}})
print(json.dumps(ray.get(read.remote())))"""


def of_cluster(served: ServeFile, device: Device) -> Iterator[Finding]:
    """Checks the ingress of the cluster at RAY_ADDRESS, using the environment variables of one of its nodes."""
    reached, said = python(_READ_VARIABLES)
    if reached:
        yield from judge(served, device, json.loads(said))


def of_this_machine(served: ServeFile, device: Device) -> Iterator[Finding]:
    """Checks the ingress with the environment variables that `epd serve` would use on this machine."""
    return judge(served, device, {**haproxy.settings(), **os.environ})


def judge(served: ServeFile, device: Device, variables: Mapping[str, str]) -> Iterator[Finding]:
    config = served.config
    if not haproxy.is_on(variables):
        devices = config.decode.replicas * config.ranks("decode")
        if device != "cpu" and devices >= _LARGE_FLEET_DEVICES:
            seen = f"the tokens of {devices} devices will all pass one Python process of Serve's on a node"
            remedy = f"use `epd serve --haproxy`, or start Ray with {haproxy.SWITCH}=1; see docs/operating.md"
            yield Finding(WARNING, "ingress", seen, remedy)
        return
    yield Finding(OK, "ingress", "HAProxy takes the requests")
    for name, harm in _RISK_IF_UNSET.items():
        if name not in variables:
            yield Finding(WARNING, "ingress", harm, f"start Ray with {name}={haproxy.settings()[name]}")
    given = variables.get(haproxy.CONNECTIONS, "")
    connections = int(given) if given.isdecimal() else haproxy.DEFAULT_CONNECTIONS
    admitted = config.limits.requests * (config.proxy.max_replicas or config.proxy.replicas)
    if admitted >= connections:
        seen = f"the proxies admit {admitted} requests, and a node's HAProxy {connections}; the next wait, with no 429"
        yield Finding(WARNING, "ingress", seen, f"start Ray with a higher {haproxy.CONNECTIONS}")
