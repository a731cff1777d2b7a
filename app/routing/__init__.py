"""Which workers serve a request. `policy` decides; the rest keeps the picture of the fleet that it decides from.

May import from app: nothing.
"""
