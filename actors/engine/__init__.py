"""The vLLM engine as its worker sees it: its config, its client, and how it is watched.

May import from actors: cpu, metrics, weights.
"""
