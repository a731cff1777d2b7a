"""The classes that vLLM loads into an engine. vLLM calls some of them connectors; we call all of them plugins.

May import from connectors: ranks, transports, device, rpc, messages, layout, records, step_clock, step_time,
upstream.
"""
