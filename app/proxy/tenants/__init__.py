"""Tenants: whose key a request has, what is left of its quota, and what it has used.

`directory` has the application's tenants, as the config names them now. Each request of one gets an `account`, which
charges the `quota` while the request runs, and is added to the `usage` when it ends.

May import from proxy: observe, routing.
"""
