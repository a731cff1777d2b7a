"""How a worker spends its time: what it measures of its own speed, and in which order its waiting jobs go.

May import from actors: nothing.
"""
