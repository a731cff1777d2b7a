"""What the proxy shows of itself and the fleet: traces, metrics, spans, status, and the page.

May import from proxy: routing.
"""
