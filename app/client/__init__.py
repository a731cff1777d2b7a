"""The Python API: `connect` and its client, `launch`, and the private Ray cluster that `launch` starts.

May import from app: deployments, proxy.
"""
