"""The address at which other nodes can reach a rank."""

import os
import socket


def own_address(worker_host: str) -> str:
    """Returns VLLM_HOST_IP if it is set, or else this machine's address on the route to the rank's worker.

    A rank under vLLM's Ray executor is not given that variable. We do not use vLLM's fallback, the address of the
    default route, since that is often on a network that the nodes do not share.
    """
    if given := os.environ.get("VLLM_HOST_IP"):
        return given
    with socket.socket(socket.AF_INET6 if ":" in worker_host else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((worker_host, 1))  # sends nothing
        return str(route.getsockname()[0])
