"""The control plane on Ray: its Serve deployment, the owner of its actors, and its links to Serve and the proxies.

`deployment` is the entry point. What it decides is in `actors/control`, which `ray_launcher` carries out.

May import from actors: autoscale, control, worker, engine, connector, metrics, placement, transport_choice.
"""
