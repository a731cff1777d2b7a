"""A request's way through the workers. Start at `attempt` for the way, and at `retry` for what a failure does.

May import from proxy: admission, observe, routing.
"""
