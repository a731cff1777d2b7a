"""The registry of patches: every attribute of a library that we replace. The code that needs a patch applies it.

May import from upstream: entries, source.
"""
