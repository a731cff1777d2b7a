"""The control plane's logic, built like a Kubernetes controller. It uses neither Ray nor vLLM, so simulations run it.

    operators, proxies, Ray and Serve ──events──▶ transition ──▶ state ──▶ store, and the proxies' list of members
                                          ▲                        │
                                          ├─────── reconciler ◀────┤
                                          └─────── supervisor ◀────┘  (starts, watches, drains and kills actors)

    spec, status   what is wanted, and what is observed. `state` holds both; all are immutable
    events         everything that can change the state
    transitions    the one pure function from a state and an event to the next state
    reconciler     a pure function from the state to decisions, with `rollout`, `canary`, `scaling` and `stopgaps`
    serve_sync     which config Serve should have
    supervisor     the tasks that do I/O, and the one writer, through which they send their events
    store          saves the state in Ray, and decides which fleet leads
    summary        the state as it is sent to the proxies; `preview` describes a change for `epd apply`

May import from actors: engine, placement, transport_choice, worker, weights.
"""
