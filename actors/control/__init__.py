"""What keeps the fleet as it is wanted, with no Ray and no vLLM, so that the simulation runs all of it.

    state        what is wanted and what is observed: the `Roster`
    reconciler   a pure function from the roster to actions; `rollout` and `scaling` are its parts
    supervisor   the loop that carries them out, through a `launcher`; `startup` has the steps of a worker's start
    changes      what an operator asks for, written into the roster
    weights      which weights a version has, and the update to files that have been overwritten
    summary      what the proxies are told

May import from actors: engine, placement, transport_choice, worker, weights.
"""
