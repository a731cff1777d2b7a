"""One worker: its Ray `actor`, the `server` that it runs, and the `jobs` that the proxies send there.

May import from actors: engine, garbage, scheduling, cpu, metrics, placement, transport_choice, weights.
"""
