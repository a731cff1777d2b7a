"""The LoRAs that every worker must have, and every proxy lists.

An entry without a path stands for a LoRA of the config that has been unloaded, and keeps the proxies from listing it.
"""

from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m

_MOST_ADAPTERS = 1024


def load_or_unload(state: State, change: m.SetAdapter) -> State:
    """Adds or removes a LoRA at run time, or records the id of one that the config lists."""
    adapter, adapters = change.adapter, state.spec.adapters
    if adapter.is_configured:  # each proxy reports the config's LoRAs as it starts, and the first report wins
        known = adapters.get(adapter.name)
        if known is None or (known.is_configured and (known.path, known.base) != (adapter.path, adapter.base)):
            return _with(state, adapter)
        return state
    if not adapter.path:
        return _unloaded(state, adapter, hide=change.configured).noting(
            "adapter", f"LoRA '{adapter.name}' was unloaded"
        )
    if adapter.name not in adapters and len(adapters) >= _MOST_ADAPTERS:
        raise DeploymentError(f"{_MOST_ADAPTERS} LoRAs are loaded already; unload one first")
    return _with(state, adapter).noting("adapter", f"LoRA '{adapter.name}' was loaded")


def lose(state: State, event: e.AdapterLost) -> State:
    if state.spec.adapters.get((adapter := event.adapter).name) != adapter:
        return state
    state = _unloaded(state, adapter, hide=adapter.is_configured)
    return state.noting("adapter", f"LoRA '{adapter.name}' was unloaded: {event.error}", event.worker, failure=True)


def change(state: State, event: e.AdapterChanged) -> State:
    if state.spec.adapters.get(name := event.old.name) != event.old:
        return state
    return _with(state, event.new).noting("adapter", f"LoRA '{name}' was loaded again, because its files have changed")


def carry_over(state: State, version: Version, before: Version | None) -> State:
    """Drops the LoRAs that do not belong to the new version, such as those loaded for another model.

    If `api.lora_modules` has changed, the LoRAs that it lists come back even if they were unloaded.
    """
    listed = str(version.config.api.get("lora_modules"))
    relisted = before is not None and listed != str(before.config.api.get("lora_modules"))
    for name, adapter in state.spec.adapters.items():
        if adapter.is_configured:
            if not version.uses(adapter):
                state = _unloaded(state, adapter)
        elif adapter.base != version.base:
            state = _unloaded(state, adapter).noting(
                "adapter", f"LoRA '{name}' was unloaded, since the model has changed"
            )
        elif relisted and not adapter.path:
            state = _unloaded(state, adapter)
    return state


def _with(state: State, adapter: m.Adapter) -> State:
    return state.with_spec(adapters={**state.spec.adapters, adapter.name: adapter})


def _unloaded(state: State, adapter: m.Adapter, *, hide: bool = False) -> State:
    state = state.with_spec(adapters={name: a for name, a in state.spec.adapters.items() if name != adapter.name})
    return _with(state, m.Adapter(name=adapter.name, path="", base=adapter.base)) if hide else state
