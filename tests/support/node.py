"""Joins a local cluster as another node, the way Ray's own tests do. `ray start` refuses to when held to loopback."""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

options = {"node_ip_address": "127.0.0.1", "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
Node(
    RayParams(gcs_address=sys.argv[1], object_store_memory=128 << 20, **options, **json.loads(sys.argv[2])), head=False
)
signal.pause()
