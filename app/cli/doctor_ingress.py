"""The part of `epd doctor` that judges what takes the HTTP requests: Serve's own HTTP proxy, or HAProxy."""

import json
import os
from collections.abc import Iterator, Mapping

from ray_epd.app.cli.findings import OK, WARNING, Finding, python
from ray_epd.configs import haproxy
from ray_epd.configs.file import ServeFile
from ray_epd.configs.schema import Device

_LARGE_FLEET = 4  # devices of decode, whose tokens one Python process can hardly relay
_WITHOUT = {
    haproxy.BINARY: "HAProxy may not notice that a client has left, whose answer is then generated to its end",
    haproxy.HARD_STOP: "HAProxy cuts the streams that still run 120 s after a proxy replica has come or gone",
    haproxy.RETRIES: "after an update that replaces several proxies, a connection that was idle may get a 500",
}
_NAMES = (haproxy.SWITCH, haproxy.CONNECTIONS, *_WITHOUT)
_READ_VARIABLES = f"""import json, os, ray
ray.init(log_to_driver=False)
read = ray.remote(num_cpus=0)(lambda: {{name: os.environ[name] for name in {_NAMES} if name in os.environ}})
print(json.dumps(ray.get(read.remote())))"""


def of_cluster(served: ServeFile, device: Device) -> Iterator[Finding]:
    """Reads the variables of one node of the cluster at RAY_ADDRESS."""
    reached, said = python(_READ_VARIABLES)
    if reached:
        yield from judge(served, device, json.loads(said))


def of_this_machine(served: ServeFile, device: Device) -> Iterator[Finding]:
    """As `epd serve` would run it."""
    return judge(served, device, {**haproxy.settings(), **os.environ})


def judge(served: ServeFile, device: Device, variables: Mapping[str, str]) -> Iterator[Finding]:
    config = served.config
    if not haproxy.is_on(variables):
        devices = config.decode.replicas * config.ranks("decode")
        if device != "cpu" and devices >= _LARGE_FLEET:
            seen = f"the tokens of {devices} devices will all pass one Python process of Serve's on a node"
            remedy = f"use `epd serve --haproxy`, or start Ray with {haproxy.SWITCH}=1; see docs/operating.md"
            yield Finding(WARNING, "ingress", seen, remedy)
        return
    yield Finding(OK, "ingress", "HAProxy takes the requests")
    for name, harm in _WITHOUT.items():
        if name not in variables:
            yield Finding(WARNING, "ingress", harm, f"start Ray with {name}={haproxy.settings()[name]}")
    given = variables.get(haproxy.CONNECTIONS, "")
    connections = int(given) if given.isdecimal() else haproxy.DEFAULT_CONNECTIONS
    places = config.limits.requests * (config.proxy.max_replicas or config.proxy.replicas)
    if places >= connections:
        seen = f"the proxies admit {places} requests, and a node's HAProxy {connections}; the next wait, with no 429"
        yield Finding(WARNING, "ingress", seen, f"start Ray with a higher {haproxy.CONNECTIONS}")
