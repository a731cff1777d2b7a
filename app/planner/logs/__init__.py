"""Reads a log of requests, in any of the formats that docs/sizing.md lists. Start at `reader.read`.

    file --records--> rows or JSON objects --formats, prompts--> `Logged` requests --reader--> the simulator's arrivals

May import from planner: simulator.
"""
