"""What the proxy shows of itself and the fleet: traces, metrics, spans, status, and the page.

`verdict` names the bottleneck for the status, with the pure rules in `stage_usage` and `bottleneck`.

May import from proxy: routing.
"""
