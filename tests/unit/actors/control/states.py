"""Builds states of the control plane in a few words."""

from math import inf

from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control.reconciler import reconcile
from ray_epd.actors.control.spec import FleetSpec, Version
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import FleetLog, FleetStatus, Rollout, Step, Survey, TrackedPool, TrackedWorker
from ray_epd.actors.control.transitions import transition
from ray_epd.actors.transport_choice import Choice
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m

NOW = 100.0  # by the wall clock too
ADDRESS = m.Address("host", 1, "")


def version(encoder=0, prefill=0, decode=1, **args):
    counts = {"encoder": {"replicas": encoder}, "prefill": {"replicas": prefill}, "decode": {"replicas": decode}}
    config = parse({"model": "old", "device": "cuda", **counts, **args})
    return replace(Version.of(config, "", {}), number=1, choice=Choice("p2p", "tcp"))


def worker(name, of, state="ready", *, node="a", age=0, **fields):
    """`name` begins with its role. One that is "placing" waits for room, and has done so for `age` seconds."""
    role, has_room = name.partition("-")[0], state not in ("placing", "failed")
    node = node if has_room else None
    member = m.Member(id=name, role=role, state=state, node=node, settings=of.settings[role], model=of.model)
    return TrackedWorker(
        member=member, devices=1, since=NOW - age, step=Step.LOAD if has_room else Step.RESERVE, **fields
    )


def report(of, phase="serving", error=None):
    return m.ProxyReport(id=f"{of.id}-{phase}", version=of.id, api=of.api, model=of.model, phase=phase, error=error)


def pool(of, node, idle=0):
    info = m.ConnectorInfo(f"connector-{node}", node, 0, ADDRESS)
    return TrackedPool(id=info.id, settings=of.pool, since=NOW - idle, info=info)


def fleet(current, *workers, to=None, proxies=(), draining=(), devices=4, pools=None, **status):
    """With `to`, an update to that version has been checked. Each worker's node has a connector.

    `draining` has the nodes that Ray drains, or the seconds that each has left.
    """
    nodes = {node: {"CPU": 8, "GPU": devices / 2} for node in "ab"}
    ends = {node: NOW + draining[node] if isinstance(draining, dict) else inf for node in draining}
    observed = {
        "now": NOW,
        "wall": NOW,
        "survey": Survey(nodes, ends),
        "workers": {w.member.id: w for w in workers},
        "pools": {w.member.node: pool(current, w.member.node) for w in workers if w.member.node} | (pools or {}),
        "rollout": to and Rollout(id=2, cause="epd apply", phase="replacing", began=NOW, deadline=NOW + 1000),
    }
    spec = FleetSpec(current=current, target=to and replace(to, number=2))
    made = State(spec=spec, status=FleetStatus(**observed | status), log=FleetLog(updates=2 if to else 1))
    return after(made, *map(e.ProxyHeard, proxies))


def after(state, *events):
    for event in events:
        state = transition(state, event, state.now + (event.seconds if isinstance(event, e.Ticked) else 0))
    return state


def decided(state):
    """The reconciler's next decisions, other than its notes of a rollout's progress."""
    while (decisions := reconcile(state)) and isinstance(decisions[0], e.NoteProgress):
        state = after(state, *decisions)
    return decisions


def at_rest(state):
    """The state once the reconciler has nothing more to decide."""
    while decisions := reconcile(state):
        state = after(state, decisions[0])
    return state
