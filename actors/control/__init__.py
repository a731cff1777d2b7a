"""The control plane's logic. It uses neither Ray nor vLLM, so the simulation runs all of it.

    state        the desired and the observed state: the `Roster`
    reconciler   a pure function from the roster to actions; `rollout` and `scaling` are its parts
    supervisor   the loop that carries them out, through a `launcher`; `startup` has the steps of a worker's start
    changes      what an operator asks for, written into the roster
    weights      which weights a version has, and the update to files that have been overwritten
    summary      the fleet's status, as it is sent to the proxies

May import from actors: engine, placement, transport_choice, worker, weights.
"""
