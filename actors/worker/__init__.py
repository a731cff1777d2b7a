"""One worker: its Ray `actor`, the `server` that it runs, and the `jobs` that the proxies send there.

May import from actors: engine, garbage, scheduling, cpu, forks, media, metrics, placement, transport_choice, weights.
"""
