"""Decides how many workers each role should have.

`capacity` and `policy` are pure, and `loop` calls them on a timer. `autoscaler` connects that loop to the control
plane, and the simulator connects it to simulated workers.

May import from actors: control.
"""
