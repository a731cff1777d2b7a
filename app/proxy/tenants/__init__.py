"""Tenants: whose key a request has, what is left of its quota, and what it has used.

May import from proxy: nothing.
"""
