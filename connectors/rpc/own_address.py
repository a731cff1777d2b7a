"""The address at which other nodes can reach a rank."""

import os
import socket


def own_address(worker_host: str) -> str:
    """A rank under vLLM's Ray executor is not given VLLM_HOST_IP, and vLLM would then take the default route's address.

    That is often a network that the nodes do not share. The route to the rank's own worker is one that they do.
    """
    if given := os.environ.get("VLLM_HOST_IP"):
        return given
    with socket.socket(socket.AF_INET6 if ":" in worker_host else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((worker_host, 1))  # sends nothing
        return str(route.getsockname()[0])
