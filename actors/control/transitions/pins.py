"""Pins what a config leaves open, such as the transport and the dtype, so that all workers of a version agree."""

from ray_epd.actors import transport_choice
from ray_epd.actors.control import events as e
from ray_epd.actors.control import rollout
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State
from ray_epd.actors.control.transitions import weights
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role


def pin_transport(state: State, event: e.TransportChosen) -> State:
    target = state.target
    return state.with_version(target, choice=event.choice) if target and target.number == event.update else state


def try_another_transport(state: State, error: str) -> State | None:
    """Restarts all workers with another transport, if that may avoid this error.

    This happens only in the first start. Later workers must pair with serving ones, so the transport stays.
    """
    if state.current or not (version := state.target) or not version.choice:
        return None
    if not (other := transport_choice.after_failure(version.config, version.choice, error)):
        return None
    for worker_id in state.workers:
        state = state.with_worker(worker_id, gone=True)
    state = state.with_version(version, choice=other).with_rollout(progress=None)
    return state.noting("start", str(other.warning), failure=True)


def pass_check(state: State, event: e.Checked) -> State:
    if state.target is None or state.target.number != event.update:
        return state
    for role, result in event.results.items():
        assert state.target is not None
        state, _ = pin_config(state, state.target, role, result)
    assert state.target is not None
    return state.with_rollout(
        phase="replacing", deadline=state.now + rollout.time_allowed(state, state.target, "replacing")
    )


def pin_config(state: State, version: Version, role: Role, result: e.ConfigResolved) -> tuple[State, str]:
    """Pins a role's resolved vLLM config, and also returns the name of the weights that were found.

    Raises DeploymentError if it disagrees with other workers'. For example, `dtype: auto` may resolve differently on
    another kind of node.
    """
    if (found := result.configured) is None:
        return state.with_version(version, takes_media=False, replicas={**version.replicas, "encoder": 0}), ""
    if found.dtype != (version.dtype or found.dtype):
        seen = f"this {role} worker has {found.dtype}, and others have {version.dtype}"
        raise DeploymentError(f"dtype: the workers disagree ({seen}); set `engine.dtype`")
    if found.commit:
        if found.commit != (first := state.spec.commits.get(version.revision, found.commit)):
            seen = f"this {role} worker has commit {found.commit[:8]}, and others have {first[:8]}"
            raise DeploymentError(f"revision: the workers disagree ({seen}); set `engine.revision` to one commit")
        state = state.with_spec(commits={**state.spec.commits, version.revision: found.commit})
    front_end = version.front_end or (found.front_end if role == "decode" else b"")
    state = state.with_version(version, dtype=found.dtype, front_end=front_end, is_moe=found.is_moe)
    return weights.identify(state, version, found.files, result.node, rewritten=result.rewritten)


def check_stopgap(version: Version, result: e.ConfigResolved) -> str:
    """Returns the name of the version's weights. Raises DeploymentError if the worker would not load just those."""
    found, known = result.configured, version.weights
    # Samples may miss a change, and no worker is left to say that its own files have not been written to.
    is_proven = found and known and known.match(found.files, result.node) and not known.is_unproven(found.files)
    if found and known and is_proven and found.dtype == version.dtype:
        return known.name
    raise DeploymentError(f"it might not load '{version.config.model}' as that model's other workers did")
