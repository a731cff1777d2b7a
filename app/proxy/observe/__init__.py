"""Observability of the proxy and the workers: traces, metrics, OTLP spans, the status and the status page.

`verdict` names the bottleneck for the status, with the pure rules in `stage_usage` and `bottleneck`.

May import from proxy: routing.
"""
