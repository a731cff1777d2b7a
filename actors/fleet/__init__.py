"""The deployment that starts, replaces and resizes workers, and tells the proxies who is serving.

May import from actors: worker, engine, connector, metrics, placement, transport_choice.
"""
