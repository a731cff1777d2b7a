"""Decides how many workers each role should have. `capacity` and `policy` are pure, and the simulator runs them too.

May import from actors: control.
"""
