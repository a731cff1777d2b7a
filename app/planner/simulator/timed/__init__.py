"""Timing models of the parts that take time: the engine, a worker's and a pool's copies, the proxy, and shared cores.

`router` models the load balancer in front of plain vLLM replicas, which are the baseline.

May import from simulator: clock, simulation_config, workload.
"""
