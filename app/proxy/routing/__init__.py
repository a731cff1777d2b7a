"""Chooses the workers for a request. `policy` decides, with the formula in `cost`, from a `snapshot` of the fleet.

`membership`, `load` and `cache_index` keep that snapshot current.

May import from proxy: nothing.
"""
