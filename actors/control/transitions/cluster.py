"""The clock, Ray's nodes, and the book-keeping that all kinds of actor share."""

from collections import Counter

from ray_epd.actors.control import events as e
from ray_epd.actors.control.state import State
from ray_epd.configs.schema import ROLES
from ray_epd.connectors import messages as m

_HISTORY_KEPT = 120  # an hour


def tick(state: State, event: e.Ticked) -> State:
    return state.with_status(now=state.now + event.seconds, ray_is_silent=event.ray_is_silent)


def survey(state: State, event: e.Surveyed) -> State:
    if event.survey == state.status.survey:
        return state
    for node in sorted(event.survey.draining.keys() - state.status.survey.draining.keys()):
        if leaving := [worker_id for worker_id, w in state.workers.items() if node in w.nodes]:
            state = state.noting("drain", f"Ray is draining a node; replacing {', '.join(leaving)}")
    return state.with_status(survey=event.survey)


def new_tag(state: State) -> tuple[State, str]:
    """Returns four hex digits for an actor's id. They come again only after 65,536 actors."""
    serial = state.status.serial + 1
    return state.with_status(serial=serial), f"{serial * 0x9E37 % 0x10000:04x}"  # so that ids do not look alike


def kill_actor(state: State, actor: str) -> State:
    """Has the supervisor kill an actor, once this state is saved."""
    return state.with_status(removing=(*state.status.removing, actor))


def forget_actor(state: State, event: e.ActorKilled) -> State:
    return state.with_status(removing=tuple(actor for actor in state.status.removing if actor != event.actor))


def clear_trouble(state: State, event: e.ClearTrouble) -> State:
    return state.with_status(troubles={at: text for at, text in state.status.troubles.items() if at != event.place})


def add_history(state: State, event: e.HistoryTaken) -> State:
    ready = Counter(member.role for worker in state.workers.values() if worker.ready for member in worker.members)
    point = m.HistoryPoint(state.status.wall, {role: ready[role] for role in ROLES}, event.judged, event.within)
    return state.with_log(history=(*state.log.history, point)[-_HISTORY_KEPT:])
