"""Takes a request through the workers. `attempt` has the normal path, and `retry` handles failures.

May import from proxy: admission, observe, routing.
"""
