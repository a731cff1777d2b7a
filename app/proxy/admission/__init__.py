"""Admission control: decides whether and when a request may start, within the `limits` of the config.

May import from proxy: observe, routing, tenants.
"""
