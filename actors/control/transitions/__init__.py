"""`transition`, the one function that changes the control plane's state. The modules here hold its cases.

May import from control: canary, events, preview, rollout, scaling, serve_sync, spec, state, status, stopgaps.
"""

from typing import assert_never

from ray_epd.actors.control import events as e
from ray_epd.actors.control.state import State
from ray_epd.actors.control.transitions import adapters, cluster, pins, pools, proxies, replicas, rollouts, workers


def transition(state: State, event: e.Event, wall: float) -> State:
    """Returns the state after an event that happens at the time `wall`, with any new lines in its log. Pure.

    An event that is ignored returns `state` itself. One that is refused raises DeploymentError.
    """
    timed = state.with_status(wall=wall)
    after = _after(timed, event)
    return state if after is timed else after


def _after(state: State, event: e.Event) -> State:
    match event:
        case e.Ticked():
            return cluster.tick(state, event)
        case e.ProxyHeard():
            return proxies.hear(state, event)
        case e.TrafficHeard():
            return proxies.count_traffic(state, event)
        case e.ForgetProxy():
            return proxies.forget(state, event)
        case e.TookOver():
            return proxies.await_links(state)
        case e.Surveyed():
            return cluster.survey(state, event)
        case e.ActorKilled():
            return cluster.forget_actor(state, event)
        case e.ClearTrouble():
            return cluster.clear_trouble(state, event)
        case e.HistoryTaken():
            return cluster.add_history(state, event)

        case e.StartWorker():
            return workers.enlist(state, event)
        case e.LetIn():
            return workers.let_in(state, event)
        case e.StepDone():
            return workers.finish_step(state, event)
        case e.Advance():
            return workers.advance(state, event)
        case e.PeerUnfit():
            return workers.note_unfit_peer(state, event)
        case e.StartFailed():
            return workers.fail_start(state, event)
        case e.GiveUp():
            return workers.fail_start(state, e.StartFailed(event.worker, event.reason, amid_kernels=True))
        case e.Relabel():
            return workers.relabel(state, event)
        case e.Dismiss():
            return workers.dismiss(state, event)
        case e.Drained() | e.CutDrainShort():
            return workers.end_drain(state, event)
        case e.WorkerDied():
            return workers.die(state, event)
        case e.Remove():
            return workers.remove(state, event)

        case e.StartPool():
            return pools.start(state, event)
        case e.PoolStarted() | e.PoolFailed() | e.PoolDied():
            return pools.observe(state, event)
        case e.RemovePool():
            return pools.remove(state, event)

        case e.Deployed():
            return rollouts.deploy(state, event)
        case e.Proposed():
            return rollouts.propose(state, event)
        case e.ServeSeen():
            return rollouts.see_serve(state, event)
        case e.TransportChosen():
            return pins.pin_transport(state, event)
        case e.Checked():
            return pins.pass_check(state, event)
        case e.CheckFailed():
            return rollouts.end(state, event.error) if state.update and state.update.id == event.update else state
        case e.NoteProgress():
            return rollouts.note_progress(state, event)
        case e.BeginCanary() | e.PassCanary():
            return rollouts.run_canary(state, event)
        case e.EndUpdate():
            return rollouts.end(state, event.error)
        case e.EndUndoing():
            return rollouts.end_undoing(state, event)

        case e.ScaleAsked():
            return replicas.scale(state, event)
        case e.Autoscaled():
            return replicas.autoscale(state, event)
        case e.AdapterAsked():
            return adapters.load_or_unload(state, event.change)
        case e.AdapterLost():
            return adapters.lose(state, event)
        case e.AdapterChanged():
            return adapters.change(state, event)
        case _:
            assert_never(event)
