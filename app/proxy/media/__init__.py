"""Images, video and audio before they reach a worker: fetched, decoded within limits, checked, and keyed.

May import from proxy: admission, routing.
"""
