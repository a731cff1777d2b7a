"""Identifies weights by their content: the fingerprint of a model's folder, and a worker's own copies of LoRAs.

May import from actors: nothing.
"""
