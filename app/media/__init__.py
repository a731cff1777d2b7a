"""Pictures, video and sound before they reach a worker: fetched, decoded within limits, checked, and keyed.

May import from app: admission, routing.
"""
