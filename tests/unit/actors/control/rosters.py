"""Builds rosters in a few words."""

from ray_epd.actors.control import changes
from ray_epd.actors.control.state import Roster, Step, Survey, Tracked, TrackedPool, Update
from ray_epd.actors.transport_choice import Choice
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m

NOW = 100.0
ADDRESS = m.Address("host", 1, "")


def version(encoder=0, prefill=0, decode=1, **args):
    counts = {"encoder": {"replicas": encoder}, "prefill": {"replicas": prefill}, "decode": {"replicas": decode}}
    made = changes.version_of(parse({"model": "old", "device": "cuda", **counts, **args}), "", {}, None)
    made.choice = Choice("p2p", "tcp")
    return made


def worker(name, of, state="ready", *, node="a", age=0, gone=False):
    """`name` begins with its role. One that is "placing" waits for room, and has done so for `age` seconds."""
    role, has_room = name.partition("-")[0], state not in ("placing", "failed")
    member = m.Member(
        id=name,
        role=role,
        state=state,
        actor=name,
        node=node if has_room else None,
        settings=of.settings[role],
        model=of.model,
    )
    return Tracked(member, 1, NOW - age, Step.LOAD if has_room else Step.RESERVE, gone=gone)


def report(of, phase="serving", error=None):
    return m.ProxyReport(id=f"{of.id}-{phase}", version=of.id, api=of.api, model=of.model, phase=phase, error=error)


def pool(of, node, idle=0):
    return TrackedPool(f"connector-{node}", of.pool, NOW - idle, m.ConnectorInfo(f"connector-{node}", node, 0, ADDRESS))


def roster(current, *workers, to=None, proxies=(), draining=(), devices=4, pools=None, **fields):
    """With `to`, an update to that version has been checked and declared. Each worker's node has a connector."""
    nodes = {node: {"CPU": 8, "GPU": devices / 2} for node in "ab"}
    made = Roster(now=NOW, current=current, survey=Survey(nodes, frozenset(draining)), declared=(to or current).id)
    made.update = to and Update(1, to, by_serve=False, checked=True, workers_moved=NOW)
    made.workers = {w.member.id: w for w in workers}
    made.pools = {w.member.node: pool(current, w.member.node) for w in workers if w.member.node} | (pools or {})
    for proxy in proxies:
        changes.hear_proxy(made, proxy)
    vars(made).update(fields)
    return made
