"""The life of a node's connector."""

from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import TrackedPool
from ray_epd.actors.control.transitions import cluster, rollouts


def start(state: State, event: e.StartPool) -> State:
    assert state.goal is not None
    settings, (state, tag) = state.goal.pool, cluster.new_tag(state)
    pool = TrackedPool(id=f"connector-{event.node[:4]}-{tag}", settings=settings, since=state.now)
    return state.with_pool(event.node, pool)


def observe(state: State, event: e.PoolStarted | e.PoolFailed | e.PoolDied) -> State:
    pool_id = event.info.id if isinstance(event, e.PoolStarted) else event.pool
    node = next((node for node, pool in state.status.pools.items() if pool.id == pool_id and not pool.failed), None)
    if node is None:
        return state
    pool = state.status.pools[node]
    match event:
        case e.PoolStarted(info):
            return state.with_pool(node, replace(pool, info=info))
        case e.PoolDied(cause=cause):
            message = f"{pool.id} died: {cause}"
            state = state.with_pool(node, replace(pool, gone=True)).with_trouble(node, message)
            return state.noting("death", message, pool.id, failure=True)
        case e.PoolFailed(error=error):
            state = state.with_pool(node, replace(pool, failed=True, since=state.now)).with_trouble(node, error)
            state = state.noting("start", f"A connector did not start: {error}", pool.id, failure=True)
            return rollouts.end(state, error) if _is_new(state, pool) else state


def remove(state: State, event: e.RemovePool) -> State:
    pools = dict(state.status.pools)
    return cluster.kill_actor(state, pools.pop(event.node).id).with_status(pools=pools)


def _is_new(state: State, pool: TrackedPool) -> bool:
    """Whether only the update under way wants this connector."""
    target, current = state.target, state.current
    if target is None or state.goal is not target or not target.choice or pool.settings != target.pool:
        return False
    return current is None or pool.settings != current.pool
