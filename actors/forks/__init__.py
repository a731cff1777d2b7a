"""Child processes that start with vLLM imported: a worker's preprocessors and, on a CPU, its server.

`fork_server` forks them, and `forked_server` carries calls to an object in one of them.

May import from actors: nothing.
"""
