"""The Ray actors: workers, connectors, and the fleet that keeps them alive.

`fleet` starts each `worker`, which drives an `engine` and preprocesses `media`; `cpu` has what only workers on CPUs
need. The modules beside them are the connector's actor, and what several packages share: placement, the choice of a
transport, metrics, and the collection of garbage.
"""
