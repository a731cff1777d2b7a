"""Reads the sizes of a model's weights and KV cache from its files. Start at `architecture.read`.

    model_config --> headers, meta_device or counted --> tensors --> architecture --> precision
    config.json      three ways to the weights' shapes   by name     by their use     in bytes, by `quantisation`

A config key that is not understood raises ValueError, and the message names the key.

May import from planner: nothing.
"""
