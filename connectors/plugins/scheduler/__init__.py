"""The jobs that `scheduler_plugin.py` adds to vLLM's scheduler, one in each module. They run on every engine step.

A "stream" is a request in its decode phase. A "neighbour" is another engine on the same device or the same cores.

May import from plugins: nothing.
"""
