"""Changes the wanted numbers of workers, for `epd scale` and for the autoscaler."""

from collections.abc import Mapping

from ray_epd.actors.control import events as e
from ray_epd.actors.control import scaling
from ray_epd.actors.control.state import State
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role

_AUTOSCALE_PAUSE_S = 600.0


def scale(state: State, event: e.ScaleAsked) -> State:
    """An operator's numbers also pause the autoscaler."""
    latest = state.versions[-1]
    changed = [f"{count} {role}" for role, count in event.replicas.items() if count != latest.replicas[role]]
    state = _with_replicas(state, event.replicas)
    if changed:
        state = state.noting("resize", f"Wanted: {', '.join(changed)}")
    if latest.config.device_budget:
        state = state.with_spec(autoscale_resumes=state.now + _AUTOSCALE_PAUSE_S)
        state = state.noting(
            "autoscale", f"Autoscale pauses for {_AUTOSCALE_PAUSE_S / 60:g} minutes, after `epd scale`"
        )
    return state


def autoscale(state: State, event: e.Autoscaled) -> State:
    assert state.current is not None and state.current.config.autoscale is not None
    numbers = ", ".join(f"{count} {role}" for role, count in event.replicas.items())
    if state.current.config.autoscale.advise_only:
        return state.noting("autoscale", f"Autoscale advises {numbers}: {event.reason}")
    try:
        return _with_replicas(state, event.replicas).noting("autoscale", f"Autoscale wants {numbers}: {event.reason}")
    except DeploymentError as error:
        state = state.with_spec(autoscale_resumes=state.now + _AUTOSCALE_PAUSE_S)
        return state.noting("autoscale", f"Autoscale cannot have {numbers}: {error}", failure=True)


def _with_replicas(state: State, replicas: Mapping[Role, int]) -> State:
    """Sets the numbers on the current version and on any update's, so that they also survive a failed update."""
    for version in state.versions:
        wanted = {**version.replicas, **replicas}
        scaling.check(version.config, wanted, version.takes_media)
        if wanted != version.replicas:
            state = state.with_version(version, replicas=wanted)
            if state.status.rollout:  # progress towards the old numbers says nothing of the new
                state = state.with_rollout(progress=None)
    return state
