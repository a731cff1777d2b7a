"""The part of the control plane that does I/O. It changes the state only by sending events to the `Writer`.

    writer     holds the state, and applies each event to it
    saver      saves each new state, and then tells the proxies
    loop       applies the reconciler's decisions, keeps time, and runs a task for each chore
    chores     which work the state calls for; `startup` and `watching` do it, through a `launcher`
    serve      follows Serve's config, and keeps it accurate
    requests   answers operators and proxies

May import from control: events, preview, reconciler, rollout, scaling, serve_sync, spec, state, status, stopgaps,
store, transitions.
"""
