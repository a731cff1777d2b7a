"""The control plane on Ray: its Serve deployment, and its links to Ray, Serve and the proxies.

`deployment` is the entry point. What it decides is in `actors/control`, which `ray_launcher`, `ray_store` and
`serve_link` carry out. `janitor` cleans up after the application has been deleted.

May import from actors: autoscale, control, worker, engine, connector, metrics, placement, transport_choice.
"""
