"""Whether a request may start, and when: the `limits` of the config, charged to each request's budget.

May import from proxy: observe, routing.
"""
