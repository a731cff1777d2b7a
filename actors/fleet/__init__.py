"""The deployment that starts, replaces and resizes workers, and tells the proxies who is serving.

`deployment` is the entry point. `lifecycle` has the steps that start one actor, `supervisor` keeps the workers at their
wanted numbers, and `registry` lists them for the proxies.

May import from actors: worker, engine, connector, metrics, placement, transport_choice.
"""
