"""What stands in for the parts that take time: an `engine`, a `worker`'s and a `pool`'s copies, the `proxy`, `cores`.

The plain replicas' `router` is here too.

May import from simulator: clock, simulation_config, workload.
"""
