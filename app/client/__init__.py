"""What a Python script uses: `connect` and its client, `launch`, and the private Ray cluster under it.

May import from app: deployments, proxy.
"""
