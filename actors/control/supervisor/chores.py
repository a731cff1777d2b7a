"""Which work the state calls for. Pure.

A *chore* is due for as long as the state shows that it is needed. So a fleet that takes over needs no record of what
the one before was doing: it finds the same chores, such as a worker's unfinished start, and carries on with them.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import Step

ChoreKind = Literal[
    "step", "watch", "drain", "relabel", "start pool", "watch pool", "kill", "check", "choose transport"
]


class Chore(NamedTuple):
    kind: ChoreKind
    actor: str = ""
    detail: object = None  # tells it apart from an earlier chore of the same kind and actor


def due(state: State) -> Iterator[Chore]:
    yield from (Chore("kill", actor) for actor in state.status.removing)
    for worker_id, worker in state.workers.items():
        member = worker.member
        if worker.gone or worker.held_back or member.state == "failed":
            continue
        if not worker.starting:
            yield Chore("watch", worker_id)
        elif not worker.step_done:
            yield Chore("step", worker_id, worker.step)
        if member.state == "draining":
            yield Chore("drain", worker_id)
        elif worker.is_relabelled:
            yield Chore("relabel", worker_id, member.role)
    for node, pool in state.status.pools.items():
        if not (pool.failed or pool.gone):
            yield Chore("watch pool" if pool.info else "start pool", pool.id, node)
    if (update := state.update) and (target := state.target):
        placed = [w.step == Step.START and w.step_done for w in state.workers.values()]
        if update.phase == "checking":
            yield Chore("check", detail=update.id)
        elif target.choice is None and placed and all(placed):  # only at the first start, which has no check
            yield Chore("choose transport", detail=update.id)
