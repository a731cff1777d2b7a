"""Nothing but the `Writer` changes the state, and it does so only through `transition`."""

import re

import pytest
from msgspec import inspect

from ray_epd.actors.control import store
from ray_epd.actors.control.state import State
from ray_epd.actors.control.supervisor import writer
from ray_epd.actors.control.transitions import transition
from tests.simulation.test_operations import run
from tests.unit.actors.control.states import ADDRESS
from tests.unit.test_imports import ROOT, SOURCES


def using(pattern):
    return {source for source in SOURCES if re.search(pattern, (ROOT / source).read_text())}


def test_every_record_of_the_state_is_frozen():
    seen, waiting = set(), [inspect.type_info(State)]
    while waiting:
        kind = waiting.pop()
        if isinstance(kind, inspect.StructType | inspect.DataclassType) and kind.cls not in seen:
            seen.add(kind.cls)
            assert (getattr(kind.cls, "__struct_config__", None) or kind.cls.__dataclass_params__).frozen, kind.cls
            waiting += [field.type for field in kind.fields]
        waiting += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
        waiting += [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    assert len(seen) > 15


def test_only_the_writer_calls_the_transitions_and_only_they_make_changed_states():
    assert using(r"transitions import .*\btransition\b") == {"actors/control/supervisor/writer.py"}
    changing = using(r"\.(with_(spec|status|log|version|rollout|worker|member|pool|trouble)|noting)\(")
    assert {source for source in changing if "control/transitions/" not in source} == {"actors/control/state.py"}


def watching_the_writers(patch):
    """Checks that each state is still as its transition made it when the next event comes, and afterwards."""
    made = {}

    def checked(state, event, wall):
        before = store.encode(ADDRESS, state)
        assert made.get(id(state), (state, before))[1] == before, "the state was changed behind the writer's back"
        after = transition(state, event, wall)
        assert store.encode(ADDRESS, state) == before and transition(state, event, wall) == after
        made[id(after)] = after, store.encode(ADDRESS, after)
        return after

    patch.setattr(writer, "transition", checked)
    return made


def test_in_a_seeded_life_the_state_changes_only_in_transitions_which_are_pure(monkeypatch):
    made = watching_the_writers(monkeypatch)
    run([0])
    assert len(made) > 500


def test_that_check_notices_another_writer(monkeypatch):
    def send(self, event, send=writer.Writer.send):
        send(self, event)
        self.state.status.troubles["somewhere"] = str(self.state.now)

    watching_the_writers(monkeypatch)
    monkeypatch.setattr(writer.Writer, "send", send)
    with pytest.raises(AssertionError, match="behind the writer's back"):
        run([0])
