"""What we assume of vLLM's records, interfaces and private names, so that a release which changes one is noticed.

May import from upstream: entries.
"""
