"""What the proxies report: their own phase, and how requests have fared on each worker."""

from msgspec.structs import replace

from ray_epd.actors.control import canary
from ray_epd.actors.control import events as e
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import TrackedProxy
from ray_epd.connectors import messages as m


def hear(state: State, event: e.ProxyHeard) -> State:
    """Records a proxy's report. A verdict sets the proxy's phase at once, without waiting for the next report."""
    report, known = event.report, state.status.proxies.get(event.report.id)
    if report.phase == "serving" and report.version == state.status.left_with_serve:
        # An earlier fleet admitted this proxy of the failed version just before it ended. Serve replaces the proxy only
        # if it gets the last good config back.
        state = state.with_status(left_with_serve="")
    elif event.verdict and report.phase in ("built", "serving"):
        report = replace(report, phase="serving" if isinstance(event.verdict, m.Admitted) else "leaving")
    if report.error and not (known and known.report.error):
        state = state.noting("death", f"Proxy {report.id} has failed: {report.error}", failure=True)
    return state.with_status(proxies={**state.status.proxies, report.id: TrackedProxy(report=report, heard=state.now)})


def await_links(state: State) -> State:
    """Gives each proxy the full time to connect to a new fleet."""
    known = state.status.proxies
    return state.with_status(
        proxies={i: replace(proxy, heard=state.now, is_linked=False) for i, proxy in known.items()}
    )


def forget(state: State, event: e.ForgetProxy) -> State:
    proxies = dict(state.status.proxies)
    report, state = proxies.pop(event.proxy).report, state.with_status(proxies=proxies)
    if report.phase != "serving" or _was_retired(state, report):
        return state
    # Serve replaces no replica of a deployment that has failed, so it must get the last good config back.
    state = state.with_status(proxy_lost=True, left_with_serve="")
    return state.noting("death", f"Proxy {event.proxy} has died, or cannot reach the fleet", failure=True)


def count_traffic(state: State, event: e.TrafficHeard) -> State:
    """A worker's last requests may be reported after it has left."""
    busy_at, known = dict(state.status.busy_at), {member.id: member for member in state.log.departed} | state.members
    for worker_id, tally in event.tallies.items():
        if member := known.get(worker_id):
            state = add_to_tally(state, member, tally)
            busy_at[canary.kind(member.role, member.settings, member.weights)] = state.now
    return state.with_status(traffic_at=state.now, busy_at=busy_at)


def add_to_tally(state: State, worker: m.Member, tally: m.Tally) -> State:
    kind, tallies = canary.kind(worker.role, worker.settings, worker.weights), state.status.tallies
    return state.with_status(tallies={**tallies, kind: tallies.get(kind, m.Tally()).plus(tally)})


def _was_retired(state: State, proxy: m.ProxyReport) -> bool:
    """Whether proxies of another version have replaced this one, so that its silence is no failure.

    A proxy reports that it is leaving, but that report is lost if the fleet is replaced at the same moment.
    """
    others = [other for other in state.serving_proxies if other.version != proxy.version]
    return state.goal is not None and len(others) >= state.goal.config.proxy.replicas
